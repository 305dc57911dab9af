"""Seeded strings that tokenizers tend to disagree on."""

import random

WORDS = [
    *[
        "the",
        "Quick",
        "brown",
        "FOX",
        "isn't",
        "can't",
        "U.S.A.",
        "e-mail",
        "3.14",
        "$2.50",
        "100%",
        "##ing",
        "a_b",
        "(x)",
        "[y]",
        "<z>",
    ],
    *["10000000", ".......", "hahahaha", "-----", "wwww", "0.00001", "!!!!!", "==="],
    *[
        "café",
        "naïve",
        "Ångström",
        "İstanbul",
        "Straße",
        "ΟΔΟΣ",
        "Ελλάς",
        "Привет",
        "ёж",
        "Việt",
        "ǅ",
        "ﬁne",
        "½",
        "™",
        "…",
        "“q”",
        "—",
        "«x»",
    ],
    *["中文", "漢字テスト", "がぎ", "ｶﾞｷﾞ", "한국어", "각", "ＡＢＣ", "１２", "、", "。", "𠀀", "豈"],
    *["مرحبا", "שָׁלוֹם", "नमस्ते", "ภาษาไทยน้ำ"],
    *["😀", "👍🏽", "👨\u200d👩\u200d👧", "🇩🇪", "❤️", "1️⃣", "▁", "▁▁a"],
    *["e\u0301", "a\u0323\u0308", "\u0301", "\u1100\u1161\u11a8"],
]
CONTROLS = (
    "\0\x01\x08\x0b\x0c\x1b\x1c\x1f\x7f\x85\x9f\xad\u200b\u200c\u200d\u200e\u2060\ufeff\ufffd\ue000"
)
SPACES = [*[" "] * 12, *[""] * 4, "  ", "\r\n", *"\t\n\r\xa0\u1680\u2003\u2028\u2029\u202f\u3000"]
SPECIAL = "[CLS] [SEP] [MASK] [PAD] [UNK] [mask] <s> </s> <pad> <unk> <mask> <extra_id_0> <0x41>"
# Latin, Greek and Cyrillic; punctuation and symbols; kana; ideographs; Hangul; faces.
BLOCKS = [(0x20, 0x52F), (0x2000, 0x20BF), (0x2100, 0x27FF), (0x3000, 0x30FF)]
BLOCKS += [(0x4E00, 0x9FA5), (0xAC00, 0xD7A3), (0xFF00, 0xFFEF), (0x1F600, 0x1F64F)]


def seeded_strings(count, seed=0):
    draw = random.Random(seed)

    def letters():
        first, last = draw.choice(BLOCKS)
        return "".join(chr(draw.randint(first, last)) for _ in range(draw.randint(1, 4)))

    kinds = {
        lambda: draw.choice(WORDS): 40,
        letters: 20,
        lambda: draw.choice(CONTROLS): 8,
        lambda: draw.choice(SPECIAL.split()): 6,
        lambda: draw.choice(["a", "é", "xy", "ж"]) * draw.choice([50, 99, 100, 101, 300]): 1,
    }

    def string():
        parts = draw.choices([*kinds], [*kinds.values()], k=draw.randint(0, 12))
        return "".join(draw.choice(SPACES) + part() for part in parts) + draw.choice(SPACES)

    return ["", *(string() for _ in range(count - 1))]
