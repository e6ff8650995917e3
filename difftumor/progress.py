"""What a long job says while it runs. The command line shows it; in Python it is a logger."""

import logging

logger = logging.getLogger("difftumor")


def note(message: str) -> None:
    """Say something that should stay on the screen, such as a default that was chosen."""
    logger.info(message)


def status(message: str) -> None:
    """Say what is running now; the next status replaces it."""
    logger.debug(message)
