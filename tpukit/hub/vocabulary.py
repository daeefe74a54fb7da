"""Works out the settings that a bare vocabulary leaves unsaid, and refuses one that is unfit.

transformers would guess: it lower-cases any vocab.txt, and makes up special tokens that are absent.
"""

import collections
import json
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from tpukit.console import say
from tpukit.errors import UsageError

# By role, in the order of their ids.
WORDPIECE_TOKENS = {
    "pad_token": "[PAD]",
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "mask_token": "[MASK]",
}
BPE_TOKENS = {
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}
BYTE_LEVEL_SPACE = "Ġ"

Files = dict[str, str]  # The text of each, by its name in a tokenizer's folder.
Settings = dict[str, Any]  # Those of tokenizer_config.json.


def complete(name: str, files: Files, given: Settings, model_type: str | None) -> Files:
    """Returns a whole tokenizer, from the `files` of a vocabulary and the settings `given`."""
    if "tokenizer.json" in files:
        settings = _pipeline(name, files["tokenizer.json"], model_type)
    elif "vocab.txt" in files:
        files = {"vocab.txt": files["vocab.txt"].rstrip("\n") + "\n"}
        settings = _wordpiece(name, files["vocab.txt"].split("\n")[:-1], given, model_type)
    else:
        settings = _byte_pairs(name, files, given)
        # transformers 4 drops the first line and the last, whatever they hold.
        merges = re.sub(r"\A#version.*", "", files["merges.txt"]).split("\n")
        files = {**files, "merges.txt": "\n".join(["#version: 0.2", *filter(None, merges), ""])}
    return {**files, "tokenizer_config.json": json.dumps({**settings, **given})}


def _wordpiece(name: str, tokens: list[str], given: Settings, model_type: str | None) -> Settings:
    settings = _special_tokens(name, tokens, WORDPIECE_TOKENS, given)
    settings["tokenizer_class"] = "Distil" * (model_type == "distilbert") + "BertTokenizer"
    settings["model_input_names"] = _input_names(model_type or "bert")
    token, times = collections.Counter(tokens).most_common(1)[0]
    if times > 1 and not given:
        raise UsageError(f"{name} lists {token!r} {times} times. Give each line its own token.")
    if "do_lower_case" not in given:
        words = [token for token in tokens if not re.fullmatch(r"\[.+\]|<.+>", token)]
        stray = min(len(words) // 100, 20)  # A few may have been added to it afterwards.
        is_cased = sum(word != word.lower() for word in words) > stray
        has_accents = sum(not unicodedata.is_normalized("NFD", word) for word in words) > stray
        settings.update(do_lower_case=not is_cased, strip_accents=not (is_cased or has_accents))
        effect = "keeps its case" if is_cased else "is lower-cased"
        accents = " and loses its accents" * settings["strip_accents"]
        say(f"Tokenizer  {name} is {'cased' if is_cased else 'uncased'}, so text {effect}{accents}")
    return settings


def _byte_pairs(name: str, files: Files, given: Settings) -> Settings:
    if "merges.txt" not in files:
        raise UsageError(f"{name} has a vocab.json, but no merges.txt beside it.")
    tokens = _object(name, files["vocab.json"])
    if BYTE_LEVEL_SPACE not in tokens and "tokenizer_class" not in given:
        raise UsageError(f"{name} is not byte-level BPE. Give the folder of its tokenizer.json.")
    settings = _special_tokens(name, tokens, BPE_TOKENS, given)
    if "mask_token" not in given:  # It stands for a word, and a word includes the space before it.
        mask = {"content": "<mask>", "lstrip": True, "normalized": False, "special": True}
        settings["mask_token"] = {"__type": "AddedToken", **mask}
    return {**settings, "tokenizer_class": "RobertaTokenizer"}


def _pipeline(name: str, text: str, model_type: str | None) -> Settings:
    """A tokenizer.json says how to tokenize, but not what each special token is for."""
    pipeline = _object(name, text)
    if (pipeline.get("post_processor") or {}).get("type") in (None, "ByteLevel"):
        raise UsageError(f"{name} puts no special tokens around a text. Give it a post_processor.")
    tokens = [token["content"] for token in pipeline.get("added_tokens", ())]
    usual, family = (BPE_TOKENS, "roberta") if "<s>" in tokens else (WORDPIECE_TOKENS, "bert")
    return {
        **_special_tokens(name, tokens, usual, {}),
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": _input_names(model_type or family),
    }


def _special_tokens(
    name: str, tokens: Collection[str], usual: Mapping[str, str], given: Settings
) -> Settings:
    missing = [token for role, token in usual.items() if role not in given and token not in tokens]
    if missing:
        raise UsageError(
            f"{name} lacks {', '.join(missing)}. Train a vocabulary with `tpukit tokenizer`, or "
            "name its special tokens in a tokenizer_config.json in its folder."
        )
    return dict(usual)


def _input_names(model_type: str) -> list[str]:
    has_types = model_type in ("bert", "electra")
    return ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]


def _object(name: str, text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{name} does not hold a JSON object: {error}") from None
