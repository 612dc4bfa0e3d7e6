"""Time and peak memory of `prepare` when a corpus, or its longest record, grows tenfold (Linux).

The corpora repeat a text. Times include start-up.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def repeated(text: str, size: int) -> str:
    return (text * (size // len(text) + 1))[:size]


def write_corpus(folder: Path, kind: str, text: str, size: int) -> None:
    (folder / "valid.jsonl").write_text(json.dumps({"text": text[:1000]}))
    with (folder / "train.jsonl").open("w") as file:
        if kind == "corpus":
            for start in range(0, size, 2000):
                print(
                    json.dumps({"text": text[start % len(text) : start % len(text) + 2000]}),
                    file=file,
                )
        else:
            whole = text if kind == "record" else "".join(text.split())
            print(json.dumps({"text": repeated(whole, size)}), file=file)


def measure(kind: str, text: str, size: int, tokenizer: str) -> tuple[float, int]:
    """Seconds, and megabytes."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        write_corpus(Path(folder), kind, text, size)
        flags = [f"--config.data.path={folder}", f"--config.data.tokenizer={tokenizer}"]
        flags.append("--config.data.seq_len=1")  # Without spaces, the text is only a few words.
        began, environment = time.perf_counter(), os.environ | {"TIDXFLOW_CACHE_DIR": cache}
        command = [sys.executable, "-m", "tidxflow", "prepare", *flags]
        quiet = subprocess.DEVNULL
        child = subprocess.Popen(command, env=environment, stdout=quiet, stderr=quiet)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        return time.perf_counter() - began, usage.ru_maxrss // 1000


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("tokenizers", nargs="*", default=["byte", "char", "word", "bpe"])
    args = parser.parse_args()
    source = args.text.read_text(encoding="utf-8")
    for name in args.tokenizers:
        for kind, size in (("corpus", 10**8), ("record", 32 * 10**6), ("no spaces", 32 * 10**6)):
            (short, _), (long, peak) = (measure(kind, source, n, name) for n in (size // 10, size))
            seconds = [round(short, 1), round(long, 1)]
            print(json.dumps({name: kind, "seconds": seconds, "peak_mb": peak}), flush=True)
