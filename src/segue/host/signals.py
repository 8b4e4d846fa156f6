"""The signals that request termination of segue."""

import signal


def get_stop_signals() -> list[int]:
    """Return the termination signals that are not ignored, as SIGHUP is under nohup."""
    signal_numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    return [number for number in signal_numbers if signal.getsignal(number) != signal.SIG_IGN]
