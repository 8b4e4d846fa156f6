"""An incremental parser of server-sent events. The input may be split at any byte."""


class SseParser:
    """Extracts the `data` of each event. Event names are ignored: no protocol depends on them."""

    def __init__(self) -> None:
        self._partial_line: list[bytes] = []  # chunks of the current incomplete line
        self._data_lines: list[bytes] = []
        self._is_after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        is_split_crlf, self._is_after_cr = self._is_after_cr and chunk[0] == 10, chunk[-1] == 13
        if is_split_crlf:
            chunk = chunk[1:]
        lines = chunk.splitlines()
        partial_line = lines.pop() if chunk and chunk[-1] not in b"\r\n" else None
        if lines and self._partial_line:
            lines[0] = b"".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        if partial_line:
            self._partial_line.append(partial_line)

        events, data_lines = [], self._data_lines
        for line in lines:
            if line.startswith(b"data:"):
                data_lines.append(line[5:])
            elif not line and data_lines:
                events.append(b"\n".join(data_lines).strip())
                data_lines.clear()
        return events

    def close(self) -> list[bytes]:
        """Return the last event, if the stream ended without the terminating blank line."""
        self._is_after_cr = False
        return self.feed(b"\n\n")
