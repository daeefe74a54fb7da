"""CoNLL and CoNLL-U: a word to a line, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from tpukit.data import characters
from tpukit.data.chunk import Columns, Remark
from tpukit.data.readers import grid, streams, text, word_rows
from tpukit.data.readers.table import Row, Table
from tpukit.data.readers.vocabulary import count_names
from tpukit.errors import UsageError

_SCHEME_TAG = re.compile(r"[BIESLUM][-_]\S+|\S+[-_][BIESLUM]|O")
_OTHER_TAG = re.compile(r"[A-Z][A-Z$]*|\d+")
_COMMENT = re.compile(r"# ?([\w.:]+ ?=|new(doc|par)\b)")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # A contraction, whose words follow, or an elided word.
_CONLLU = ("id", "tokens", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")


def read_conll(path: str, asked: Columns) -> Table:
    if asked.form != "tags":
        raise UsageError(f"{path} holds a word to a line, which only --task=tagging reads.")
    head = list(_split(streams.read_head(path, asked.encoding)))
    words = [line for line in head if line[1] and not line[1][0].startswith("#")]
    words = words or [line for line in head if line[1]]
    header = words[0][0] if words and count_names(words[0][1], asked) > 1 else 0
    width = len(words[0][1]) if header else grid.usual_width(words)[0]
    sample = [line for line in words if line[0] > header and len(line[1]) == width]
    first = _first_column(sample)
    is_numbered, has_scheme = first == "number", _are_tags(fields[-1] for _, fields in sample)
    names = words[0][1] if header else _names(width, first)
    if header and names[0].startswith('"'):
        raise UsageError(f"{path}: quotes in CoNLL are part of a word. Save it without quoting.")

    def is_comment(line: grid.Line) -> bool:
        """Other files may have # and #hashtag as words."""
        fields = line[1]
        if not fields[0].startswith("#") or is_numbered or len(fields) != width:
            return fields[0].startswith("#")
        return not _are_tags(fields[-1:]) if has_scheme else bool(_COMMENT.match(" ".join(fields)))

    def sentence_of(line: grid.Line) -> object:
        return line[1][:1] if first == "sentence" else bool(line[1])

    def rows(wanted: Sequence[str]) -> Iterator[Row]:
        positions = [names.index(name) for name in wanted]
        lines = itertools.islice(_split(streams.read_lines(path, asked.encoding)), header, None)
        for is_sentence, group in itertools.groupby(lines, sentence_of):
            sentence = word_rows.bounded(path, group) if is_sentence else []
            body = list(itertools.dropwhile(is_comment, sentence))
            yield from (Remark(n, "", "heading") for n, _ in sentence[: len(sentence) - len(body)])
            if is_numbered:
                body = [line for line in body if not _NOT_A_WORD.fullmatch(line[1][0])]
            if odd := [line for line in body if len(line[1]) != len(names)]:
                number, fields = odd[0]
                shown = " ".join(fields)[:100]
                yield Remark(
                    number, f"expected {len(names)} fields, found {len(fields)} in {shown!r}"
                )
            elif body:
                yield (
                    body[0][0],
                    [[fields[at].strip(" ") for _, fields in body] for at in positions],
                )

    return Table(path, "line", names, rows)


def read_tagged(path: str, asked: Columns) -> Table:
    """Reads a file whose name says little: CoNLL, unless it is a table or a sentence to a line."""
    head = streams.read_head(path, asked.encoding)
    filled = [line for line in head if line.strip() and not line.startswith("#")]
    is_by_sentence = sum(_is_sentence(line, len(filled)) for line in filled) > len(filled) / 3
    has_ids = filled and word_rows.id_column(filled[0].strip().split("\t"))
    return (text.read_text if is_by_sentence or has_ids else read_conll)(path, asked)


def _is_sentence(line: str, lines: int) -> bool:
    if "\t" in line:
        return any(len(cell.split()) > 2 or "', '" in cell for cell in line.split("\t"))
    *others, last = line.split()
    if not others:
        return len(characters.split(last)) > 3
    if len(others) == 1 and _are_tags(others):
        return False
    return not (_SCHEME_TAG.fullmatch(last) or (lines > 1 and _OTHER_TAG.fullmatch(last)))


def _are_tags(cells: Iterable[str]) -> bool:
    return all(map(_SCHEME_TAG.fullmatch, cells))


def _first_column(sample: Sequence[grid.Line]) -> str:
    """What it holds: the "word", its "tag", its "number", its "sentence"'s, or something "else"."""
    columns = list(zip(*(fields for _, fields in sample), strict=True))
    if len(columns) < 2 or _are_tags(columns[1]):
        return "word"
    if _are_tags(columns[0]) and not _are_tags(columns[-1]):
        return "tag"
    ids = {number: fields[0] for number, fields in sample if not _NOT_A_WORD.fullmatch(fields[0])}
    pairs = [(ids[number - 1], id_) for number, id_ in ids.items() if number - 1 in ids]
    is_wide = len(columns) > 2
    repeats = is_wide and sum(before == after for before, after in pairs) > len(pairs) / 3
    if not all(map(str.isdecimal, ids.values())):
        return "else" if repeats else "word"
    if repeats:
        return "sentence"
    if ids and sum(int(after) - int(before) == 1 for before, after in pairs) >= len(pairs) / 3:
        return "number"
    return "else" if is_wide else "word"


def _names(width: int, first: str) -> list[str]:
    """A column has only its number where nothing says what it is, so that the user is asked."""
    numbers = list(map(str, range(width)))
    match first, width:
        case "word", _:
            return ["tokens", *numbers[1:-1], "tags"][:width]
        case "tag", 2:
            return ["tags", "tokens"]
        case "number" | "sentence", 3:
            return ["id", "tokens", "tags"]
        case "number", _:
            return list(_CONLLU) if width == len(_CONLLU) else ["id", "tokens", *numbers[2:]]
    return numbers


def _split(lines: Iterable[str]) -> Iterator[grid.Line]:
    """Splits at tabs, or else at spaces. Any other white space may be a word."""
    for number, line in enumerate(lines, 1):
        line = line.rstrip(" \t\r\n")
        fields = line.split("\t") if "\t" in line else list(filter(None, line.split(" ")))
        yield number, [] if line.startswith("-DOCSTART-") else fields
