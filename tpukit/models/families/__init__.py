"""One file for each family of encoders: its config, its block, its tensor names and its cost."""

from collections.abc import Mapping
from typing import Any

from tpukit.errors import UsageError
from tpukit.models.families.base import Family
from tpukit.models.families.bert import BERT
from tpukit.models.families.deberta import DEBERTA
from tpukit.models.families.distilbert import DISTILBERT
from tpukit.models.families.electra import ELECTRA
from tpukit.models.families.modernbert import MODERNBERT
from tpukit.models.families.mpnet import MPNET
from tpukit.models.families.roberta import CAMEMBERT, DATA2VEC, ROBERTA, XLM_ROBERTA

FAMILIES: dict[str, Family] = {  # by the `model_type` of a config
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
    "camembert": CAMEMBERT,
    "data2vec-text": DATA2VEC,
    "distilbert": DISTILBERT,
    "mpnet": MPNET,
    "electra": ELECTRA,
    "deberta-v2": DEBERTA,
    "modernbert": MODERNBERT,
}


def family_of(config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    if kind not in FAMILIES:
        raise UsageError(f"--model is of type {kind!r}. tpukit trains: {', '.join(FAMILIES)}.")
    return FAMILIES[kind]
