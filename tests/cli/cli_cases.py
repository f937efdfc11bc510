"""The input that the command gets unless a test gives another."""

TEXTS = ["the cat sat", "", "café 東京 🙂", "one\u2028two\x0cthree\x85four\rfive", " a dog ", ""]
PLAIN = "".join(f"{text}\n" for text in TEXTS)
