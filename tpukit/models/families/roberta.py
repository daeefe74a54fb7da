"""RoBERTa (Liu et al. 2019) and its kin: BERT with other heads, and later positions."""

import dataclasses

from tpukit.models.families.bert import BERT

ROBERTA = dataclasses.replace(
    BERT,
    architecture="Roberta",
    prefix="roberta",
    config={
        **BERT.config,
        "vocab_size": ("vocab_size", 50265),
        "transform_activation": (None, "gelu"),
        "pooler_input_dropout": ("classifier_dropout", None),
        "pad_token_id": ("pad_token_id", 1),
    },
    heads={
        **BERT.heads,
        "pooler": "classifier.dense",
        "classifier": "classifier.out_proj",
        "transform": "lm_head.dense",
        "norm": "lm_head.layer_norm",
        "decoder": "lm_head",
    },
    positions_follow_padding=True,
)

XLM_ROBERTA = dataclasses.replace(ROBERTA, architecture="XLMRoberta")
CAMEMBERT = dataclasses.replace(ROBERTA, architecture="Camembert")
DATA2VEC = dataclasses.replace(ROBERTA, architecture="Data2VecText", prefix="data2vec_text")
