"""Messages go to the log of the current run."""

import logging

from mmengine.logging import print_log


def log(message: str, level: int = logging.INFO) -> None:
    print_log(message, logger='current', level=level)


def warn(message: str) -> None:
    log(message, logging.WARNING)
