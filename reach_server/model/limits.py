"""The stated limits on what agents and providers send."""

MAX_ARGUMENT_BYTES = 1 << 20
MAX_REPLY_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_DIGITS = 1000
MAX_NAME_LENGTH = 256
MAX_PATTERNS = 256
