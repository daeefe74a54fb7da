"""Tiny Hugging Face models, and data that they can learn."""

import random

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = [f"w{number}" for number in range(40)]
VOCABULARY = [*SPECIAL, "good", "bad", "##s", "##ing", "?", ".", *WORDS]
TYPED = ("bert", "electra")
OWN_CONFIG = {
    "mpnet": {"pad_token_id": 1},  # it has no other
    "electra": {"embedding_size": 16},
    "deberta-v2": {  # as v3's checkpoints have it
        "type_vocab_size": 0,
        "position_biased_input": False,
        "relative_attention": True,
        "pos_att_type": "p2c|c2p",
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "position_buckets": 8,
        "max_relative_positions": 16,
    },
    "modernbert": {  # one global layer, and two with a window
        "num_hidden_layers": 3,
        "local_attention": 4,
        "classifier_pooling": "mean",
        "cls_token_id": 2,
        "bos_token_id": 2,
        "sep_token_id": 3,
        "eos_token_id": 3,
    },
}


def tokenizer(family="bert"):
    """A WordPiece tokenizer. RoBERTa's gives no token types, as the real one does not."""
    import tokenizers
    import transformers

    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.decoder = tokenizers.decoders.WordPiece()
    names = ["input_ids", *["token_type_ids"] * (family in TYPED), "attention_mask"]
    roles = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names, **dict(zip(roles, SPECIAL, strict=True))
    )


def config(family="bert", dropout=0.0, **overrides):
    import transformers

    if family == "distilbert":
        shape = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
        rates = ("dropout", "attention_dropout", "seq_classif_dropout", "qa_dropout")
    else:
        shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        shape.update(intermediate_size=48, type_vocab_size=2 if family in TYPED else 1)
        rates = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    shape.update(vocab_size=len(VOCABULARY), max_position_embeddings=66, pad_token_id=0)
    if family == "modernbert":
        del shape["type_vocab_size"]
        rates = ("embedding_dropout", "attention_dropout", "mlp_dropout", "classifier_dropout")
    shape.update(OWN_CONFIG.get(family, {}))
    return transformers.AutoConfig.for_model(
        family, **{**shape, **dict.fromkeys(rates, dropout), **overrides}
    )


def save_model(folder, family="bert", head="", labels=None, **overrides):
    """`head` is the end of an AutoModel class's name. Every weight is far from its default."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    if labels:
        overrides.update(id2label=dict(enumerate(labels)))
        overrides.update(label2id={name: index for index, name in enumerate(labels)})
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config(family, **overrides))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return str(folder)


def sentences(number, seed=0, longest=14):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, longest))) for _ in range(number)]


def reviews(number, seed=0):
    """Columns in which one word gives the label away."""
    labels = random.Random(seed).choices(["neg", "pos"], k=number)
    texts = [
        f"{'good' if label == 'pos' else 'bad'} {text}"
        for label, text in zip(labels, sentences(number, seed), strict=True)
    ]
    return {"text": texts, "label": labels}


def write_tsv(path, columns):
    rows = [columns.keys(), *zip(*columns.values(), strict=True)]
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return str(path)
