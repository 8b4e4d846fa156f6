from segue.ui.input_history import append_to_history, load_history


def test_history_skips_corrupt_records(home):
    append_to_history("one\ntwo")
    history_path = home / ".segue" / "input-history.jsonl"
    history_path.write_bytes(history_path.read_bytes() + b'"torn\xff\n')
    append_to_history("three")
    assert load_history() == ["one\ntwo", "three"]


def test_history_file_is_private(home):
    append_to_history("one")
    history_path = home / ".segue" / "input-history.jsonl"
    assert history_path.stat().st_mode & 0o777 == 0o600


def test_oldest_lines_are_evicted_at_size_limit(home):
    lines = [f"{number} {'x' * 30_000}" for number in range(50)]
    for line in lines:
        append_to_history(line)
    retained_lines = load_history()
    assert 10 < len(retained_lines) < 36
    assert retained_lines == lines[-len(retained_lines) :]
    assert (home / ".segue" / "input-history.jsonl").stat().st_mode & 0o777 == 0o600
