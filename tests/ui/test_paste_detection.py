import pytest

from segue.ui.paste_detection import PasteDetector


@pytest.mark.parametrize(
    ("input_text", "expected_paste"),
    [("y", ""), ("\r", ""), ("a\x1b[A", ""), ("typed fast\r", "typed fast"), ("a\rb\r", "a\rb\r")],
)
def test_only_multi_character_read_is_paste(input_text, expected_paste):
    assert PasteDetector().extract_paste(input_text) == expected_paste


def test_enter_after_end_paste_is_key_press():
    (detector := PasteDetector()).extract_paste("one\rtwo")
    detector.end_paste()
    assert detector.extract_paste("\r") == ""
