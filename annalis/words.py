"""The words of a text, as keyword search sees them."""

import re
import unicodedata

FILLERS = frozenset(
    [
        "a",
        "about",
        "am",
        "an",
        "and",
        "any",
        "are",
        "as",
        "at",
        "be",
        "been",
        "but",
        "by",
        "can",
        "could",
        "d",
        "did",
        "do",
        "does",
        "for",
        "from",
        "had",
        "has",
        "have",
        "he",
        "her",
        "him",
        "his",
        "how",
        "i",
        "if",
        "in",
        "into",
        "is",
        "it",
        "its",
        "ll",
        "m",
        "me",
        "my",
        "of",
        "on",
        "or",
        "our",
        "please",
        "re",
        "s",
        "she",
        "should",
        "so",
        "some",
        "t",
        "that",
        "the",
        "their",
        "them",
        "then",
        "there",
        "these",
        "they",
        "this",
        "those",
        "to",
        "us",
        "ve",
        "was",
        "we",
        "were",
        "what",
        "when",
        "where",
        "which",
        "who",
        "whom",
        "why",
        "will",
        "with",
        "would",
        "you",
        "your",
    ]
)
_MOST_TERMS = 32
_LONGEST = 64
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Scripts in which spaces do not part words, or not from their endings."""
_MARKS = "\u0900-\u0963\u0966-\u0dff"
"""The vowel signs of Indian scripts are no letters to `re`."""
_WORD = re.compile(rf"([{_UNSPACED}]+)|(?:[^\W_{_UNSPACED}]|[{_MARKS}])+")
_ASCII_WORD = re.compile(f"([a-z0-9]{{1,{_LONGEST}}})[a-z0-9]*")
"""What `_WORD` finds in ASCII, several times as fast."""
_POINTS = [code for code in (*range(0x591, 0x74B), *range(0x898, 0x900)) if unicodedata.category(chr(code)) == "Mn"]
"""The marks of Hebrew, Arabic and Syriac, which most writing leaves out."""
_PLAIN = dict.fromkeys([*range(0x300, 0x370), *_POINTS, 0xFB1E, 0x640, 0x6E5, 0x6E6]) | {0x671: 0x627}
"""Without accents and points, the Arabic tatweel and small vowels, and the wasla on an alef."""


def words_of(text: str) -> list[str]:
    """Without case and accents. Unspaced text gives each character, and each pair of neighbours.

    PostgreSQL stores these words, so a change to them needs a new version of `IndexTables`.
    """
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    text = unicodedata.normalize("NFC", unicodedata.normalize("NFKD", text).translate(_PLAIN))
    words: list[str] = []
    for found in _WORD.finditer(text.casefold()):
        if run := found[1]:
            words += [*(run[at : at + 2] for at in range(len(run) - 1)), *run]
        else:
            words.append(found[0][:_LONGEST])
    return words


def terms_of(query: str) -> list[str]:
    """The words worth searching for. A long query has its point at the start or the end."""
    terms = [word for word in dict.fromkeys(words_of(query)) if word not in FILLERS]
    return terms if len(terms) <= _MOST_TERMS else [*terms[: _MOST_TERMS // 2], *terms[-_MOST_TERMS // 2 :]]
