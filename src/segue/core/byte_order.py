"""Detection of UTF-16 and UTF-32 from a byte-order mark."""

import codecs

# The mark of UTF-32-LE begins with that of UTF-16-LE, so it comes first.
_ENCODINGS_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def detect_encoding(content: bytes, requested_encoding: str = "utf-8") -> str:
    """Return the encoding that the BOM of `content` indicates, or else `requested_encoding`.

    The BOM is ignored unless `requested_encoding` is UTF-8.

    A detected encoding has an explicit byte order, so the decoded text begins with U+FEFF.
    """
    if codecs.lookup(requested_encoding).name == "utf-8":
        for mark, encoding in _ENCODINGS_BY_MARK.items():
            if content.startswith(mark):
                return encoding
    return requested_encoding
