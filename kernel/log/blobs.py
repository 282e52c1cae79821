"""Large content, kept beside the log.

Content over the limit is cut so that each long string is a piece of its own. The pieces are stored under keyed
hashes and line 2 lists the keys, so an image or a prompt is stored once per session, however many events hold it.
The key of the hash is the session's first salt, which erasure destroys.
"""

import hmac
import re
from collections.abc import Iterator

from pydantic_core import from_json

from annalis.kernel.log.record import dump_json, encoded
from annalis.kernel.log.sealing import ContentKey

BLOB_LIMIT = 256 * 1024
BLOB_MARK = b'"$blobs":'
SEALED_MARK = b',"$sealed":"'

_LONG_STRING = 64 * 1024
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_REFERENCE = (BLOB_MARK, b"," + BLOB_MARK)


def pieces(text: bytes) -> Iterator[bytes]:
    """Cut JSON text around its long strings: every second piece is one."""
    start = 0
    for string in _STRING.finditer(text):
        if string.end() - string.start() >= _LONG_STRING:
            yield text[start : string.start()]
            yield string[0]
            start = string.end()
    yield text[start:]


def blob_key(session_salt: bytes, piece: bytes) -> str:
    return encoded(hmac.digest(session_salt, piece, "sha256")).decode()


def set_aside(content: bytes, session_salt: bytes, blobs: dict[str, bytes], key: ContentKey | None) -> bytes:
    """The line that stands for `content`, which is large or must be encrypted. What it refers to joins `blobs`."""
    reference, names = _REFERENCE[content.startswith(b",")], [key.name] if key else []
    if key and key.unsaved:
        blobs[key.name] = key.unsaved
    if key and len(content) <= BLOB_LIMIT:
        return b'%b["%b"]%b%b"' % (reference, key.name.encode(), SEALED_MARK, encoded(key.seal(content)))
    for piece in filter(None, pieces(content)):
        piece = key.seal(piece, repeatable=True) if key else piece
        names.append(blob_key(session_salt, piece))
        blobs[names[-1]] = piece
    return reference + dump_json(names)


def referenced(content: bytes) -> list[str]:
    """The blobs that a content line needs; none if it is the content itself."""
    if not content.startswith(_REFERENCE):
        return []
    names = from_json(content[content.index(b":") + 1 : content.index(b"]") + 1])
    if not (type(names) is list and all(type(name) is str for name in names)):
        raise ValueError("its list of blobs is malformed")
    return names
