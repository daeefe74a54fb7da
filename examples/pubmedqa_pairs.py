"""Writes PubMedQA's questions, each with the first part of its abstract, as train and test pairs.

python examples/pubmedqa_pairs.py PUBMEDQA_DATA_FOLDER
"""

import json
import sys
from pathlib import Path


def main(folder: Path) -> None:
    articles = json.loads((folder / "ori_pqal.json").read_text())
    test_ids = json.loads((folder / "test_ground_truth.json").read_text())
    for name, is_test in (("train_pairs.jsonl", False), ("test_pairs.jsonl", True)):
        with open(name, "w") as file:
            for id_, article in articles.items():
                if (id_ in test_ids) == is_test:
                    pair = {"question": article["QUESTION"], "passage": article["CONTEXTS"][0]}
                    print(json.dumps(pair), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
