"""Reading UTF-8 files with a size limit, and escaping tokens for display."""

from pathlib import Path

MAX_FILE_BYTES = 1 << 30


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of 1 GiB. Split it.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None


def escape_token(token: str) -> str:
    """Return `token` with a middle dot for each space, and unprintable characters escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in token).replace(" ", "·")
