"""Messages go to the log of the current run."""

import logging

from mmengine.logging import MMLogger, print_log


def log(message: str, level: int = logging.INFO) -> None:
    print_log(message, logger='current', level=level)


def warn(message: str) -> None:
    log(message, logging.WARNING)


def log_resume(message: str, level: int = logging.INFO) -> None:
    """Say what a resume has changed. Under SafeResumeHook this joins the resume's one report."""
    MMLogger.get_current_instance().log(level, message, extra=dict(is_about_resume=True))
