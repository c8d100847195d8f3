"""Times the encoding of a large corpus, made by repeating a text, and reports the process's peak memory.

python benchmarks/text_encoding.py wiki.valid.tokens [--tokens 100000000]
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

from robust_attention.data.text.corpus import Corpus
from robust_attention.data.text.tokens import encode_for_training
from robust_attention.data.text.wikitext import VOCABULARY_SIZE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=100_000_000)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8-sig")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ROBUST_ATTENTION_CACHE"] = folder
        with Path(folder, "train.txt").open("w", encoding="utf-8") as file:
            # Repeating a text adds no words, so these make the vocabulary as large as WikiText-103's.
            file.writelines(f"word{index}\n" for index in range(VOCABULARY_SIZE))
            file.writelines([text] * -(-options.tokens // len(text.split())))
        for title in ("first time", "from the cache"):
            start = time.perf_counter()
            stream, vocabulary = encode_for_training(Corpus(root=folder).train())
            seconds = time.perf_counter() - start
            print(f"{title}: {len(stream.ids):,} tokens of {len(vocabulary):,} words in {seconds:.1f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:,.0f} MiB")


if __name__ == "__main__":
    main()
