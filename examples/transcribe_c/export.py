"""Writes the libraries and the table of tokens that `main.c` needs, into build/whisper/."""

from pathlib import Path

import sartor
from examples import onnx_writer, whisper


def token_bytes() -> list[bytes]:
    """Returns the UTF-8 of each token. The published file spells each byte as a visible letter."""
    visible = [byte for byte in range(33, 256) if chr(byte).isprintable()]
    others = [byte for byte in range(256) if byte not in visible]
    letters = {chr(x): x for x in visible} | {chr(256 + n): x for n, x in enumerate(others)}
    numbers = onnx_writer.published_json(whisper.REPOSITORY, "vocab.json")
    return [bytes(map(letters.__getitem__, each)) for each in sorted(numbers, key=numbers.get)]


def main() -> Path:
    folder, special = onnx_writer.FOLDER / "whisper", whisper.vocabulary()
    for name, path in zip(("encoder", "decoder"), whisper.write_published(), strict=True):
        sartor.export(path, folder / name, name=name)
    lines = [f"#define {name.upper()} {x}" for name, x in special.items() if isinstance(x, int)]
    lines.append("static const char *const TOKENS[] = {")
    for token in token_bytes()[: special["end"]]:
        lines.append('  "' + "".join(f"\\{byte:o}" for byte in token) + '",')
    (folder / "tokens.h").write_text("\n".join([*lines, "};", ""]), encoding="ascii")
    return folder


if __name__ == "__main__":
    main()
