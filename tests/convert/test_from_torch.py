"""`from_torch` against torch's own modules."""

import keras
import numpy as np
import pytest

import keras_attention as ka
from tests.helpers import to_numpy

pytestmark = pytest.mark.slow  # `make test` does not install the peer.

torch = pytest.importorskip("torch")
nn = torch.nn

RANDOM = np.random.default_rng(0)
SOURCE_REAL = np.arange(5) < np.array([[5], [3], [4]])
TARGET_REAL = np.arange(7) < np.array([[4], [7], [2]])


def sequence(length, width=12):
    return RANDOM.normal(size=(3, length, width)).astype("float32")


def allowed(source_length, target_length):
    """A mask over pairs, in which every query keeps the first key."""
    return (RANDOM.random((source_length, target_length)) < 0.6) | (np.arange(target_length) == 0)


def trained(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module.eval()


def assert_agree(output, module, *inputs, real=SOURCE_REAL, **masks):
    """`masks` are ours, in which True means attend; torch's mean the opposite."""
    blocked = {name: torch.tensor(~mask) for name, mask in masks.items()}
    expected = module(*map(torch.tensor, inputs), **blocked)
    expected = (expected[0] if isinstance(expected, tuple) else expected).detach().numpy()
    np.testing.assert_allclose(to_numpy(output)[real], expected[real], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "options", [{}, {"bias": False, "dropout": 0.2}, {"kdim": 6}, {"kdim": 6, "vdim": 10}], ids=str
)
def test_attention(options):
    module = trained(nn.MultiheadAttention(12, 4, batch_first=True, **options))
    query, key, value = sequence(5), sequence(7, module.kdim), sequence(7, module.vdim)
    layer, pairs = ka.from_torch(module), allowed(5, 7)
    given = {"value": value, "attention_mask": pairs[None], "target_mask": TARGET_REAL}
    output = layer(query, key, **given)
    assert_agree(output, module, query, key, value, attn_mask=pairs, key_padding_mask=TARGET_REAL)
    assert layer.attention_dropout_probability == module.dropout


def test_a_time_first_module_gives_a_batch_first_layer_and_the_dtype_is_kept():
    module, x = trained(nn.MultiheadAttention(12, 4)), sequence(5)
    layer = ka.from_torch(module)
    output = to_numpy(layer(x)).swapaxes(0, 1)
    assert_agree(output, module, *[x.swapaxes(0, 1)] * 3, real=SOURCE_REAL.T)
    halved = nn.MultiheadAttention(12, 4, batch_first=True, dtype=torch.bfloat16)
    assert ka.from_torch(halved).query_weight.dtype == "bfloat16"
    assert ka.from_torch(halved, dtype="float32").query_weight.dtype == "float32"


BLOCKS = [
    {},
    {"norm_first": True, "activation": "gelu", "layer_norm_eps": 0.1},
    {"bias": False, "activation": nn.GELU("tanh"), "dropout": 0.0},
    {"activation": nn.LeakyReLU(0.3)},
]


def assert_encodes_alike(module):
    x, pairs = sequence(5), allowed(5, 5)
    output = ka.from_torch(module)(x, attention_mask=pairs[None], mask=SOURCE_REAL)
    name = "mask" if hasattr(module, "layers") else "src_mask"
    assert_agree(output, module, x, src_key_padding_mask=SOURCE_REAL, **{name: pairs})


def assert_decodes_alike(module):
    x, memory, pairs = sequence(5), sequence(7), allowed(5, 7)
    output = ka.from_torch(module)(
        x,
        memory,
        mask=SOURCE_REAL,
        encoder_output_mask=TARGET_REAL,
        cross_attention_mask=pairs[None],
    )
    masks = {"tgt_key_padding_mask": SOURCE_REAL, "memory_key_padding_mask": TARGET_REAL}
    causal = np.tri(5, dtype=bool)
    assert_agree(output, module, x, memory, tgt_mask=causal, memory_mask=pairs, **masks)


@pytest.mark.parametrize("options", BLOCKS, ids=str)
def test_layers(options):
    arguments = {"d_model": 12, "nhead": 4, "dim_feedforward": 9, "batch_first": True, **options}
    assert_encodes_alike(trained(nn.TransformerEncoderLayer(**arguments)))
    assert_decodes_alike(trained(nn.TransformerDecoderLayer(**arguments)))


def test_activations():
    functional = nn.functional
    modules = nn.ReLU(inplace=True), nn.ReLU6(), nn.SELU(), nn.Softplus(), nn.ELU(), nn.Sigmoid()
    for activation in (
        *modules,
        functional.silu,
        functional.mish,
        functional.leaky_relu,
        torch.tanh,
    ):
        block = nn.TransformerEncoderLayer(12, 4, 9, activation=activation, batch_first=True)
        assert_encodes_alike(trained(block))


def encoder(norm=None, **options):
    block = nn.TransformerEncoderLayer(12, 4, 9, batch_first=True, **options)
    return trained(nn.TransformerEncoder(block, 2, norm, enable_nested_tensor=False))


@pytest.mark.parametrize(
    "norm",
    [None, nn.LayerNorm(12, 0.3), nn.LayerNorm(12, elementwise_affine=False), nn.RMSNorm(12)],
    ids=str,
)
def test_a_stack_with_any_final_norm(norm):
    assert_encodes_alike(encoder(norm, norm_first=True, bias=False))


def test_both_stacks_of_a_transformer():
    module = trained(nn.Transformer(12, 4, 2, 3, 9, batch_first=True))
    assert_encodes_alike(module.encoder)
    assert_decodes_alike(module.decoder)
    with pytest.raises(ValueError, match="its encoder and its decoder"):
        ka.from_torch(module)


def test_the_weights_are_copies_that_survive_saving(tmp_path):
    module, x = encoder(nn.LayerNorm(12, 0.3), activation=nn.GELU("tanh")), sequence(5)
    model = keras.Sequential([keras.Input((5, 12)), ka.from_torch(module)])
    model.save(tmp_path / "model.keras")
    model.set_weights([weight * 0 for weight in model.get_weights()])
    assert_agree(keras.saving.load_model(tmp_path / "model.keras")(x), module, x)


def test_what_is_not_supported_is_named():
    class Doubled(nn.MultiheadAttention):
        def forward(self, x):
            return 2 * super().forward(x, x, x)[0]

    class Halved(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) / 2

    unlike, extended, patched, stripped = (encoder() for _ in range(4))
    patched.layers[1].self_attn.forward = print
    stripped.layers[0].dropout = nn.Identity()
    unlike.layers[1].norm_first = True
    extended.gain = nn.Parameter(torch.ones(12))
    cases = {
        "add_bias_kv": nn.MultiheadAttention(12, 4, add_bias_kv=True),
        "add_zero_attn": nn.MultiheadAttention(12, 4, add_zero_attn=True),
        "Received Doubled": Doubled(12, 4),
        "Halved that replaces _ff_block": Halved(12, 4, 9),
        "replaces forward": patched.layers[1],
        "dropout must be .* Received Identity": stripped.layers[0],
        "normalized_shape": encoder(nn.LayerNorm((5, 12), elementwise_affine=False)),
        "elementwise_affine=True": encoder(nn.RMSNorm(12, elementwise_affine=False)),
        "Received str": "model.pt",
        "Received <function": encoder(activation=lambda x: x),
        r"Received ELU\(alpha=2": encoder(activation=nn.ELU(2.0)),
        "Received BatchNorm1d": encoder(nn.BatchNorm1d(12)),
        "0 and 1 differ": unlike,
        "no use for the tensors gain": extended,
    }
    for message, module in cases.items():
        with pytest.raises(ValueError, match=message):
            ka.from_torch(module)
    with pytest.raises(ValueError, match="dtype must be a float"):
        ka.from_torch(encoder(), dtype="int8_from_float32")


def test_a_stack_has_no_dropout_on_its_input():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5, batch_first=True, norm_first=True)
    for weight in (*layer.linear2.parameters(), *layer.self_attn.out_proj.parameters()):
        weight.data.zero_()  # The stack is then the identity.
    stack, x = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False), np.ones((2, 5, 8))
    np.testing.assert_array_equal(to_numpy(ka.from_torch(stack)(x, training=True)), x)
