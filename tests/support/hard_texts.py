"""Seeded strings that are hard on a tokenizer."""

import random

# Latin, combining marks, Greek, Cyrillic, Hebrew, Arabic, Indic, Thai, Hangul, punctuation and
# symbols, kana, ideographs, compatibility forms, emoji, mathematical letters, and recent scripts.
BLOCKS = [
    (0x00, 0x7F), (0x80, 0x24F), (0x300, 0x36F), (0x370, 0x3FF), (0x400, 0x4FF), (0x590, 0x5FF),
    (0x600, 0x8FF), (0x900, 0xDFF), (0xE00, 0xFFF), (0x1100, 0x11FF), (0x1700, 0x1FFF),
    (0x2000, 0x206F), (0x2070, 0x2BFF), (0x2E00, 0x33FF), (0x4E00, 0x4FFF), (0xA000, 0xABFF),
    (0xAC00, 0xD7FF), (0xE000, 0xE0FF), (0xF900, 0xFFFF), (0x10000, 0x11FFF), (0x16000, 0x16FFF),
    (0x1D400, 0x1D7FF), (0x1E000, 0x1EFFF), (0x1F000, 0x1FBFF), (0x2A600, 0x2B9FF),
    (0xE0000, 0xE01FF), (0x10000, 0x10FFFF),
]  # fmt: skip
WORDS = [
    *["the", "of", "and", "Hello", "WORLD", "tokenization", "don't", "I'LL"],
    *["we've", "it’s", "naïve", "İstanbul", "ΟΔΟΣ"],  # noqa: RUF001
    *["straße", "Привет", "مرحبا", "नमस्ते", "你好世界", "こんにちは", "안녕"],
    *["3.14159", "1,000,000", "x²+ﬁ", "½"],
    *["https://example.org/a?b=c", "snake_case", "##ing", "</w>", "▁", "Ġ"],
    *["...", "!!!", "``q''", "ẹ́"],
    *["👨\u200d👩\u200d👧\u200d👦", "👍🏽", "🇩🇪🇫🇷", "❤️", "1️⃣", "각", "\ufeff", "\u200b", "�"],
]
SPACES = [" "] * 12 + ["", "", "", "  ", "\n", "\r\n", "\t", " \n ", "\u00a0", "\u3000", "\u2028"]


def hard_texts(count, added_tokens=(), seed=0):
    rng = random.Random(seed)

    def letters():
        low, high = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(low, high)) for _ in range(rng.randint(1, 5)))

    def piece():
        kind = rng.random()
        if kind < 0.003:
            return rng.choice([letters(), rng.choice(WORDS), rng.choice(SPACES), "a"]) * 120
        if kind < 0.06 and added_tokens:
            return rng.choice(added_tokens)
        return rng.choice(WORDS) if kind < 0.5 else letters()

    return [
        "".join(rng.choice(SPACES) + piece() for _ in range(rng.randint(0, 6))) + rng.choice(SPACES)
        for _ in range(count)
    ]
