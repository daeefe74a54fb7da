"""DistilBERT (Sanh et al. 2019): BERT's block under other names, with no token types."""

from tpukit.models.families.bert import BERT, Bert, embedding_names

DISTILBERT = Bert(
    architecture="DistilBert",
    prefix="distilbert",
    config={
        **BERT.config,
        **dict.fromkeys(("hidden_size", "embedding_size"), ("dim", 768)),
        "layers": ("n_layers", 6),
        "heads": ("n_heads", 12),
        "intermediate_size": ("hidden_dim", 3072),
        "type_vocab_size": (None, 0),
        **dict.fromkeys(("activation", "transform_activation"), ("activation", "gelu")),
        "pooler_activation": (None, "relu"),
        "norm_epsilon": (None, 1e-12),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
        "pooler_dropout": ("seq_classif_dropout", 0.2),
        "tagger_dropout": (None, None),
        "span_dropout": ("qa_dropout", 0.1),
    },
    requires=BERT.requires,
    encoder={
        **embedding_names("word", "position"),
        "block_{}/qkv": tuple(f"transformer.layer.{{}}.attention.{part}_lin" for part in "qkv"),
        "block_{}/attention_output": ("transformer.layer.{}.attention.out_lin",),
        "block_{}/attention_norm": ("transformer.layer.{}.sa_layer_norm",),
        "block_{}/expand": ("transformer.layer.{}.ffn.lin1",),
        "block_{}/contract": ("transformer.layer.{}.ffn.lin2",),
        "block_{}/output_norm": ("transformer.layer.{}.output_layer_norm",),
    },
    heads={
        **BERT.heads,
        "pooler": "pre_classifier",
        "transform": "vocab_transform",
        "norm": "vocab_layer_norm",
        "decoder": "vocab_projector",
    },
    drops_attention_output=False,
)
