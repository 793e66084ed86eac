"""Prints src/data/tokenizer/unicode_versions.hpp, by probing `tokenizers` with each character.

Run it with Python 3.11, whose `unicodedata` has Unicode 14, when the pin of `tokenizers` changes.
"""

import unicodedata

from tokenizers import Regex, normalizers, pre_tokenizers

SPACE, NUMBER, WORD, PUNCTUATION, CONTROL, MARK, NONSPACING, UNAFFECTED = (1 << i for i in range(8))
# The other planes are empty or private.
ALL = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE1000)]))
OLD = {letter: unicodedata.category(letter) for letter in ALL}
HEADER = """\
// Written by scripts/make_unicode_versions.py.
//
// `tokenizers` mixes versions of Unicode: 8 for punctuation and BERT's classes, 9 for normal forms,
// 16 for regular expressions, and 17 for case and digits. These sorted tables hold where that
// differs from Unicode 14, the oldest that Oniguruma and utf8proc are expected to know.
#pragma once

#include <cstdint>

namespace onnxgrad::data::tokenizing {

struct CodeRange {
  int32_t first, last, value;
};

// clang-format off"""


def stand_ins() -> dict[str, int]:
    """For each character whose category is new, the nearest one before it of that category."""
    found = {}
    for category in set(OLD.values()) - {"Cn"}:
        letters = normalizers.Replace(Regex(rf"\P{{{category}}}+"), "").normalize_str(ALL)
        last: dict[int, int] = {}  # By length in UTF-8. The first pass gives each a start.
        for letter in letters[::-1] + letters:
            size = len(letter.encode())
            if OLD[letter] == category:
                last[size] = ord(letter)
            else:
                assert size >= 3
                found[letter] = last.get(size, -1)
    assert -1 not in found.values()
    return found


def traits_of_category(category: str) -> int:
    major = {"L": WORD, "M": WORD | MARK, "N": WORD | NUMBER, "P": PUNCTUATION, "Z": SPACE}
    minor = {"Mn": WORD | MARK | NONSPACING, "No": NUMBER, "Pc": PUNCTUATION | WORD, "Cn": 0}
    return minor.get(category, (major | {"C": CONTROL}).get(category[0], 0))


def probed_traits(recent: dict[str, int]) -> dict[str, int]:
    def words(splitter: pre_tokenizers.PreTokenizer, text: str) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(text)]

    def dropped(kept: str | list[str]) -> set[str]:
        return set(ALL) - set("".join(kept))

    spaces = dropped(words(pre_tokenizers.WhitespaceSplit(), ALL))
    digits = words(pre_tokenizers.Digits(True), "aa".join(ALL) + "a")
    pairs = words(pre_tokenizers.Whitespace(), "a" + " a".join(ALL))
    uncleaned = dropped(normalizers.BertNormalizer(True, False, False, False).normalize_str(ALL))
    accents = dropped(normalizers.BertNormalizer(False, False, True, False).normalize_str(ALL))
    marks = dropped(normalizers.StripAccents().normalize_str(ALL))
    nfkd, nfd = normalizers.NFKD().normalize_str, normalizers.NFD().normalize_str
    whole = {x for x in ALL if unicodedata.decomposition(x) and nfkd(x) == x}
    members = {
        SPACE: spaces,
        NUMBER: {word for word in digits if len(word) == 1} - {"\0"},
        WORD: {word[1] for word in pairs if len(word) == 2},
        PUNCTUATION: dropped(words(pre_tokenizers.Punctuation("removed"), ALL)),
        CONTROL: {x for x in uncleaned if OLD[x][0] == "C"},
        MARK: marks,
        NONSPACING: {x for x in accents if nfd(x) == x or OLD[x] == "Mn"},
        # utf8proc would compose U+11A7 into a Hangul syllable, and so lose it.
        UNAFFECTED: {x for x in ALL if OLD[x][0] == "M"} - marks | whole | {*recent, "\u11a7"},
    }
    return {x: sum(trait for trait, letters in members.items() if x in letters) for x in ALL}


def print_table(name: str, comment: str, values: dict[str, int], step: int = 0) -> None:
    """Neighbors share a range if their values rise by `step`."""
    rows: list[list[int]] = []
    for code, value in sorted((ord(letter), value) for letter, value in values.items()):
        if rows and rows[-1][1:] == [code - 1, value - step * (code - rows[-1][0])]:
            rows[-1][1] = code
        else:
            rows.append([code, code, value])
    lines = [" "]
    for row in rows:
        cell = " {{0x{:X}, 0x{:X}, 0x{:X}}},".format(*row)
        lines[-1:] = [lines[-1] + cell] if len(lines[-1] + cell) <= 100 else [lines[-1], " " + cell]
    print(f"/// {comment}\nconstexpr CodeRange {name}[] = {{", *lines, "};\n", sep="\n")


def main() -> None:
    assert unicodedata.unidata_version == "14.0.0"
    recent = stand_ins()
    expected = {x: traits_of_category(OLD[x]) for x in ALL} | {
        x: UNAFFECTED | traits_of_category(OLD[chr(old)]) & (WORD | NUMBER)
        for x, old in recent.items()
    }
    exceptions = {x: bits for x, bits in probed_traits(recent).items() if bits != expected[x]}
    unknown = "".join(x for x in ALL if OLD[x] == "Cn")
    lowered = zip(unknown, normalizers.Lowercase().normalize_str(unknown), strict=True)
    capitals = {x: ord(small) for x, small in lowered if x != small}
    print(HEADER)
    print_table("kStandIns", "Recent characters, with an older one of the same category.", recent)
    print_table("kTraitExceptions", "The bits of `Trait`, where the category misleads.", exceptions)
    print_table("kRecentCapitals", "With the lowercase of the first in each range.", capitals, 1)
    print("// clang-format on\n\n}  // namespace onnxgrad::data::tokenizing")


if __name__ == "__main__":
    main()
