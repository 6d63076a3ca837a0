"""Opening a text file whatever its compression, encoding and line ends."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from runner.errors import RunnerError

# The UTF-32 marks come first, because the little-endian one starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"PAR1": "a Parquet file",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}
# What a byte that is not UTF-8 is read as, so that the reader can name its line.
UNDECODABLE = re.compile("[\ud800-\udfff]")


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open UTF-8, UTF-16 or UTF-32 text, gzipped or not. Lines end in "\\n".

    Failures to read, inside the `with` block too, become a RunnerError.
    """
    try:
        with ExitStack() as stack:
            raw: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if raw.peek(2).startswith(b"\x1f\x8b"):
                raw = stack.enter_context(gzip.GzipFile(fileobj=raw))
            head = raw.peek(4)[:4]
            if head in _OTHER_FORMATS:
                raise RunnerError(f"{path}: is {_OTHER_FORMATS[head]}; give plain or gzipped text")
            yield stack.enter_context(io.TextIOWrapper(raw, _encoding(head), "surrogateescape"))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise RunnerError(f"{path}: the gzip data is damaged or cut short ({error})") from error
    except UnicodeDecodeError as error:
        raise RunnerError(f"{path}: is not valid {error.encoding} ({error.reason})") from error
    except OSError as error:
        raise RunnerError(f"{path}: cannot be read ({error.strerror or error})") from error


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    # Our formats start with an ASCII character, so a zero byte gives unmarked text away.
    if head[:3] == b"\0\0\0" or head[1:] == b"\0\0\0":
        return "utf-32-le" if head[0] else "utf-32-be"
    if head[:1] == b"\0":
        return "utf-16-be"
    return "utf-16-le" if head[1:2] == b"\0" else "utf-8-sig"
