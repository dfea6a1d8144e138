"""Text in a script whose words have combining marks."""

import random

WORDS = ["किताबें", "विद्यार्थी", "पढ़ता", "नदी", "हिंदी", "सुंदर", "लड़कियाँ", "जाती", "है।"]


def hindi(count):
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=12)) for _ in range(count)]
