"""PyTorch's transformers, as the reference."""

import numpy as np
import torch
import transformers

from tests.samples import HEADS


def load_pytorch(folder, task):
    """Fails if transformers would warn about any weight."""
    kind = getattr(transformers, f"AutoModel{HEADS[task]}")
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    model.get_input_embeddings().padding_idx = None  # MPNet's is the tiny [UNK], which is trained
    return model.eval()


def as_padded(packed, task, model):
    """An update that was made without packing, as the arguments of `model`."""
    rows = {name: x[: int(packed["rows"])] for name, x in packed.items() if name != "rows"}
    inputs = {"input_ids": rows["input_ids"], "attention_mask": rows["example_ids"] > 0}
    if model.config.model_type not in ("distilbert", "mpnet", "modernbert"):
        inputs["token_type_ids"] = rows["token_type_ids"]
    if model.config.model_type == "mpnet":  # or it would take the tiny [UNK], id 1, for padding
        inputs["position_ids"] = rows["position_ids"] + 2
    if task == "qa":
        inputs["start_positions"], inputs["end_positions"] = rows["labels"].argmax(1).T
    elif task in ("tagging", "mlm"):
        row, slot = np.nonzero(rows["slot_examples"])
        inputs["labels"] = np.full(rows["input_ids"].shape, -100)
        inputs["labels"][row, rows["picks"][row, slot]] = rows["labels"][row, slot]
    else:
        inputs["labels"] = rows["labels"][:, 0]
    return {
        name: torch.tensor(x if x.dtype.kind == "f" else x.astype(np.int64))
        for name, x in inputs.items()
    }


def text_logits(folder, *columns, max_length=None):
    """Logits of a classifier for raw texts, padded as people usually do it."""
    model = load_pytorch(folder, "classification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    logits = []
    for start in range(0, len(columns[0]), 32):
        texts = [column[start : start + 32] for column in columns]
        options = {"padding": True, "truncation": True, "max_length": max_length}
        with torch.no_grad():
            logits.append(model(**tokenizer(*texts, **options, return_tensors="pt")).logits)
    return torch.cat(logits).numpy()
