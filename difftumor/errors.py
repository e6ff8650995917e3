"""The errors that users can fix themselves."""


class InputError(ValueError):
    """Bad input. The message names the place, the cause and the remedy."""


class LostPeerError(ConnectionError):
    """Another process of a job that spans several has gone."""
