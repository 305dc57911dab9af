"""T5 checkpoints."""

from keras.layers import RMSNormalization

from keras_attention.convert.config import Config
from keras_attention.convert.families import bart, family
from keras_attention.convert.families.family import Family, Head, Recipe, attention_names, is_tied
from keras_attention.convert.files import Tensors
from keras_attention.convert.weights import Table, blocks, table
from keras_attention.core.scores import Dot
from keras_attention.layers.feed_forward import FeedForward
from keras_attention.layers.multi_head import MultiHeadAttention
from keras_attention.models.seq2seq import Seq2SeqTransformer
from keras_attention.models.token_encoder import TokenEncoder
from keras_attention.positions import RelativeBuckets


def _stack(stack: str, depth: int, gated: bool) -> Table:
    attentions = {"attention": "SelfAttention"}
    if stack == "decoder":
        attentions["cross_attention"] = "EncDecAttention"
    block = {}
    for index, (ours, theirs) in enumerate(attentions.items()):
        block[f"{ours}_norm"] = f"layer.{index}.layer_norm"
        block |= attention_names(f"layer.{index}.{theirs}", "q", "k", "v", "o", ours=ours)
    last = f"layer.{len(attentions)}"
    block["feed_forward_norm"] = f"{last}.layer_norm"
    for ours, theirs in ("gate", "wi_0"), ("hidden", "wi_1" if gated else "wi"), ("output", "wo"):
        block[f"feed_forward.{ours}_projection"] = f"{last}.DenseReluDense.{theirs}"
    position = "block.0.layer.0.SelfAttention.relative_attention_bias"
    own = table({"position": position, "final_norm": "final_layer_norm"})
    return table(own | blocks(block, depth, "blocks", "block"), f"{stack}.", f"{stack}.")


def _recipe(config: Config, tensors: Tensors) -> Recipe:
    config.require(is_causal=None, is_decoder=False)
    size, depth = config.count("d_model", 512), config.count("num_layers", 6)
    vocabulary_size = config.count("vocab_size", 32128)
    dropout = config.dropout("dropout_rate", 0.1)
    kind = str(config.get("feed_forward_proj", "relu"))
    gated = config.flag("is_gated_act", kind.startswith("gated-"))
    name = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    activation = config.activation("dense_act_fn", name)
    tokens = config.changed(bos_token_id=None).text_tokens(vocabulary_size, None, 1, pad=0)
    arguments = {
        "model_size": size,
        "head_count": config.count("num_heads", 8),
        "layer_count": depth,
        "head_size": config.count("d_kv", 64),
        "feed_forward_size": config.count("d_ff", 2048),
        "pad_token": tokens["pad_token"],
        "position": RelativeBuckets(
            config.count("relative_attention_num_buckets", 32),
            config.count("relative_attention_max_distance", 128),
        ),
        "norm_first": True,
        "dropout": dropout,
        "attention": MultiHeadAttention(
            attention_dropout_probability=dropout, use_bias=False, score=Dot(1.0)
        ),
        "feed_forward": FeedForward(
            size, activation=activation, gated=gated, use_bias=False, dropout=dropout
        ),
        "norm": RMSNormalization(epsilon=config.positive("layer_norm_epsilon", 1e-6)),
    }
    for stack in ("encoder", "decoder"):  # Drop copies; a differing table is refused later.
        tensors.merge("shared.weight", f"{stack}.embed_tokens.weight")
    sources = _stack("encoder", depth, gated)
    is_encoder = config.task in ("token_classification", "embedding")
    if is_encoder:
        tensors.discard(r"decoder\..*")
        tensors.merge("shared.weight", "lm_head.weight")
    if is_encoder or config.is_one_of("T5EncoderModel", "T5ForTokenClassification"):
        arguments["vocabulary_size"] = vocabulary_size
        return TokenEncoder, arguments, sources | table({"embedding": "shared"})

    # transformers 4 says "do not scale" by not tying; transformers 5 has a key for it.
    scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
    decoder_depth = config.count("num_decoder_layers", depth)
    arguments.update(
        encoder_vocabulary_size=vocabulary_size,
        decoder_vocabulary_size=vocabulary_size,
        decoder_layer_count=decoder_depth,
        start_token=config.get("decoder_start_token_id", config.get("pad_token_id", 0)),
        end_token=tokens["end_token"],
        share_embeddings=True,
        tie_embeddings=is_tied(config, tensors, "shared.weight", True),
        logit_scale=size**-0.5 if scaled else 1.0,
    )
    sources |= table({"decoder_embedding": "shared", "output_projection": "lm_head"})
    return Seq2SeqTransformer, arguments, sources | _stack("decoder", decoder_depth, gated)


def _heads(config: Config) -> dict[str, Head]:
    dropout = {"dropout": config.dropout("classifier_dropout", 0.0)}
    return bart.heads(config, 512) | {"token_classification": Head({"head": "classifier"}, dropout)}


T5 = Family(
    _recipe,
    "transformer.",
    r".*EncDecAttention\.relative_attention_bias\.weight",
    "T5",
    _heads,
    classes={"Model": "T5EncoderModel"},
    prefixes={"ForConditionalGeneration": "", "ForQuestionAnswering": ""},
    aliases=family.size_keys("d_model", "num_heads", "num_layers") | {"head_dim": "d_kv"},
    overflows_float16=True,
)
