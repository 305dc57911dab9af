"""The backend functions on TensorFlow. Only a trace for XLA gets an op that needs it."""

import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

import tensorflow as tf

from keras_attention.backend.types import Tensor

# TensorFlow keeps int32 arithmetic on the host, even beside a GPU.
HASH_DTYPE = "uint32"
GPU_INTEGER = "int64"

# The ops that draw from a hidden state. Those that take a seed begin with "Stateless".
_DRAW = re.compile(
    "Random(?!IndexShuffle|.*Grad)|Rng|Stateful(?!Partitioned)|(Parameterized)?TruncatedNormal"
    "|Multinomial|.*CandidateSampler"
)

_is_for_xla: weakref.WeakKeyDictionary[tf.Graph, bool] = weakref.WeakKeyDictionary()

softmax = tf.nn.softmax
split_rows = tf.split
take_rows = tf.gather
untransformed = tf.autograph.experimental.do_not_convert


def is_concrete(x: Tensor) -> bool:
    return not tf.is_symbolic_tensor(x)


def is_under_xla() -> bool:
    """Whether the graph that is being traced is for XLA.

    TensorFlow has no public way to ask. But it marks each `cond` that its own executor is to run,
    so this traces one apart from the graph. Without that mark, only what suits XLA is done.
    """
    if tf.executing_eagerly():
        return False
    graph = tf.compat.v1.get_default_graph()
    if graph not in _is_for_xla:
        probe = tf.function(lambda x: tf.cond(x, lambda: x, lambda: ~x), autograph=False)
        nodes = probe.get_concrete_function(tf.TensorSpec((), tf.bool)).graph.get_operations()
        _is_for_xla[graph] = not any("_lower_using_switch_merge" in x.node_def.attr for x in nodes)
    return _is_for_xla[graph]


def has_dynamic_shapes(x: Tensor) -> bool:
    return not is_under_xla()


def densify(x: Tensor) -> tuple[Tensor, Tensor | None]:
    if not isinstance(x, tf.RaggedTensor):
        return x, None
    # XLA's error names the op that it lacks.
    dense = x.to_tensor(name="pad_ragged_rows_first_or_pass_jit_compile_False")
    return dense, tf.sequence_mask(x.row_lengths(), tf.shape(dense)[1])


def assert_in_graph(condition: Tensor, message: str) -> None:
    tf.debugging.Assert(condition, [message])


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return tf.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)


def wide_matmul(a: Tensor, b: Tensor, dtype: str, transpose_b: bool = False) -> Tensor:
    """Only XLA has a product from 16 bits into float32.

    Without it the factors are widened. TF32, on a GPU from Ampere on, multiplies them exactly on
    its tensor cores.
    """

    @tf.custom_gradient
    def product(a: Tensor, b: Tensor) -> tuple[Tensor, Callable[[Tensor], Any]]:
        def gradient(upstream: Tensor) -> tuple[Tensor, Tensor]:
            left, right, upstream = (tf.cast(x, dtype) for x in (a, b, upstream))
            to_a = matmul(upstream, right, transpose_b=not transpose_b)
            to_b = matmul(upstream, left, True) if transpose_b else matmul(left, upstream, True)
            return tf.cast(to_a, a.dtype), tf.cast(to_b, b.dtype)

        if is_under_xla():
            narrow = (tf.stop_gradient(tf.cast(x, dtype)) for x in (a, b))
            return _into_float32(*narrow, transpose_b), gradient
        wide = tf.cast(a, tf.float32), tf.cast(b, tf.float32)
        return matmul(*wide, transpose_b=transpose_b), gradient

    return product(a, b)


def needing_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled even if the trace that holds it is later called without XLA."""
    graph = tf.function(lambda *x: function(*x), jit_compile=True, autograph=False)
    # Calling the function itself would warn of retracing once it had seen a few shapes.
    return lambda *arguments: graph.get_concrete_function(*arguments)(*arguments)


@needing_xla
def _into_float32(a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
    return tf.matmul(a, b, transpose_b=transpose_b, output_type=tf.float32)


def argmax(x: Tensor) -> Tensor:
    return tf.argmax(x, axis=-1)  # Keras's own reads every sign bit as int32, on the host.


def loop(start: Tensor, stop: Tensor, body: Callable[[Tensor, Any], Any], state: Any) -> Any:
    def step(index: Tensor, old: Any) -> tuple[Tensor, Any]:
        new = body(index, old)
        for before, after in zip(tf.nest.flatten(old), tf.nest.flatten(new), strict=True):
            after.set_shape(before.shape)
        return index + 1, new

    start = tf.convert_to_tensor(start, tf.int32)
    # Each iteration under way holds its tiles. Two keep the cores as busy as the default ten.
    return tf.while_loop(lambda i, _: i < stop, step, (start, state), parallel_iterations=2)[1]


def switch(index: Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
    """Nested `tf.cond`s, since XLA seems to hang while it compiles a `tf.switch_case`.

    It evaluates that op's operands in an interpreter, and with them all that they come from.
    """

    def from_branch(first: int) -> Any:
        if first == len(branches) - 1:
            return branches[first]()
        return tf.cond(tf.equal(index, first), branches[first], lambda: from_branch(first + 1))

    return from_branch(0)


def true_select(condition: Tensor) -> Tensor:
    """tf2onnx makes a `where` into products, which NaN and inf survive, unless it tests for inf."""
    if tf.executing_eagerly():
        return condition
    return tf.math.is_inf(tf.where(condition, float("inf"), 0.0))


def fresh_zeros(shape: Sequence[Tensor], dtype: str) -> Tensor:
    """A graph would fold `zeros` into one constant for all layers and all requests."""
    return tf.raw_ops.Empty(shape=shape, dtype=dtype, init=True)


def true_indices(flags: Tensor) -> Tensor:
    return tf.reshape(tf.where(flags), [-1])


def spread_rows(x: Tensor, rows: Tensor, count: Tensor) -> Tensor:
    return tf.scatter_nd(tf.expand_dims(rows, 1), x, tf.cast([count, *x.shape[1:]], rows.dtype))


def add_rows(x: Tensor, rows: Tensor, updates: Tensor, overwrite: bool = False) -> Tensor:
    if overwrite and x.dtype == tf.float32:  # Without XLA, a scatter copies all of `x`.
        flat = tf.reshape(updates, [-1, x.shape[-1]])
        return tf.raw_ops.InplaceAdd(x=x, i=tf.reshape(rows, [-1]), v=flat)
    rows = tf.expand_dims(rows, -1)
    if x.dtype.size == 2:  # A GPU lacks the usual op for 16 bits. XLA turns this sum back into it.
        return x + tf.scatter_nd(rows, updates, tf.shape(x, rows.dtype))
    return tf.tensor_scatter_nd_add(x, rows, updates)


# Without XLA a scatter in a loop copies its whole target, and a tensor list does not. These are
# `tf.TensorArray`'s ops, which unlike that class take a shape that is known only at run time.
def zero_tiles(shape: Sequence[Tensor], dtype: str) -> Tensor:
    return tf.raw_ops.TensorListReserve(
        element_shape=tf.stack(shape[1:]), num_elements=shape[0], element_dtype=dtype
    )


def add_tile(buffer: Tensor, index: Tensor, update: Tensor) -> Tensor:
    old = tf.raw_ops.TensorListGetItem(
        input_handle=buffer, index=index, element_shape=tf.shape(update), element_dtype=update.dtype
    )
    return tf.raw_ops.TensorListSetItem(input_handle=buffer, index=index, item=old + update)


def read_tiles(buffer: Tensor, shape: Sequence[Tensor], dtype: str) -> Tensor:
    tiles = tf.raw_ops.TensorListStack(
        input_handle=buffer, element_shape=tf.stack(shape[1:]), element_dtype=dtype
    )
    return tf.reshape(tiles, shape)


def vjp(
    function: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        output = function(*inputs)

    def pull_back(upstream: Tensor) -> list[Tensor]:
        gradients = tape.gradient(output, inputs, upstream, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in gradients]

    return output, pull_back


def with_gradient(
    forward: Callable[..., Any], backward: Callable[..., Any], inputs: list[Tensor], constants: Any
) -> Tensor:
    @tf.custom_gradient
    def function(*watched: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        # Hide the inputs from the tape, which would otherwise keep every iteration of the loops.
        values = [tf.stop_gradient(x) for x in watched]
        output, saved = forward(values, constants)

        def gradient(upstream: Tensor) -> list[Tensor]:
            upstream = tf.convert_to_tensor(upstream)
            gradients = backward(values, constants, saved, tf.stop_gradient(upstream))
            # A second derivative would come out as zero. Tie in a term that refuses it instead.
            empties = (tf.cast(x[None][:0], tf.float32) for x in (upstream, *watched))
            refusal = tf.raw_ops.PreventGradient(
                input=tf.add_n([tf.reduce_sum(x) for x in empties]),
                message='Second derivatives of attention need implementation="dense".',
            )
            return [x + tf.cast(refusal, x.dtype) for x in gradients]

        return tf.identity(output), gradient

    return function(*map(tf.convert_to_tensor, inputs))


def traced_once(function: Callable[..., Any]) -> Callable[..., Any]:
    # Without XLA, the function is not inlined, so that it is optimized once and not for each call.
    # XLA gets a trace of its own, which keeps its loops in a form that is slow without XLA.
    attributes = {"_noinline": True}, None
    graphs = [tf.function(function, autograph=False, experimental_attributes=x) for x in attributes]

    def run(*arguments: Any) -> Any:
        if tf.executing_eagerly():
            return function(*arguments)
        # Calling the function itself would warn of retracing once it had seen a few shapes.
        return graphs[is_under_xla()].get_concrete_function(*arguments)(*arguments)

    return run


def recompute(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, Any]:
    first_run: list[Any] = []

    def differentiable_part(*tensors: Tensor) -> list[Tensor]:
        # TensorFlow finds the variables among the inputs by watching them being read.
        given = iter(tensors)
        arguments = [x if isinstance(x, tf.Variable) else next(given) for x in inputs]
        outputs, extra = function(*arguments)
        if not first_run:
            first_run.extend((outputs, extra))
        elif not _repeats(first_run[0], outputs):
            raise ValueError(
                "A recomputed layer must give the same numbers the second time, or its gradient is "
                "wrong, and tf.random draws others. Draw from keras.random, with a SeedGenerator "
                "that the layer holds."
            )
        return outputs

    wrap = tf.recompute_grad if tf.executing_eagerly() else _recomputed_in_a_branch
    tensors = [x for x in inputs if not isinstance(x, tf.Variable)]
    return wrap(differentiable_part)(*tensors), first_run[1]


def _repeats(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether a second run is as the first. In a graph, it is all that the current branch holds."""
    if not tf.executing_eagerly():
        graph = tf.compat.v1.get_default_graph().as_graph_def()
        # Its library holds the bodies of its loops, branches and calls.
        nodes = [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
        return not any(_DRAW.match(node.op) for node in nodes)

    def size(x: Tensor) -> Tensor:
        return tf.reduce_sum(tf.abs(tf.cast(x, tf.float32)))

    # A GPU may add in another order each time.
    return not any(size(x - y) > 1e-5 * size(x) for x, y in zip(first, second, strict=True))


def _recomputed_in_a_branch(function: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """`tf.recompute_grad` for a graph, with the second run inside a `tf.cond`.

    XLA schedules an op as early as it can, and would make the loops' buffers and the dropout masks
    of all second runs at the start. It moves nothing out of a branch.
    """

    @tf.custom_gradient
    def run(*tensors: Tensor) -> tuple[list[Tensor], Callable[..., Any]]:
        def gradient(*upstreams: Tensor, variables: Sequence[Tensor] = ()) -> Any:
            dense = [tf.convert_to_tensor(x) for x in upstreams]

            def second_run() -> Sequence[Tensor]:
                own = [tf.identity(x) for x in tensors]
                return vjp(lambda *_: function(*own), [*own, *variables])[1](dense)

            def all_nan() -> Sequence[Tensor]:
                return [tf.zeros_like(x) + float("nan") for x in (*tensors, *variables)]

            # The condition has to be one that no compiler can know.
            is_nan = tf.reduce_any(tf.math.is_nan(tf.reshape(dense[0], [-1])[:1]))
            found = tf.nest.flatten(tf.cond(is_nan, all_nan, second_run))
            return (found[: len(tensors)], found[len(tensors) :]) if variables else found

        return function(*tensors), gradient

    return run


def recomputation_of(frame: FrameType) -> tuple[Any, bool] | None:
    name = frame.f_code.co_qualname
    is_second_run = name.endswith(".inner_recompute_grad")
    is_run = is_second_run or name.endswith(".inner")
    if is_run and name.startswith("recompute_grad.<locals>.inner"):
        return frame.f_locals["kwargs"], is_second_run
    return None


def read_variable(variable: Any) -> Tensor:
    return tf.convert_to_tensor(variable.value)


def after(previous: Sequence[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    if tf.executing_eagerly() or not previous:
        return tensors
    # XLA ignores control dependencies. No compiler knows that this is False, and NaN leaves it so.
    firsts = [tf.reshape(x[:1, :1, :1, :1], [-1]) > float("inf") for x in previous]
    never = tf.reduce_any(tf.concat(firsts, 0))
    return [x | never if x.dtype.is_bool else x + tf.cast(never, x.dtype) for x in tensors]


def trace(function: Callable[[], None], training: bool, on_accelerator: bool) -> None:
    tf.function(function, jit_compile=on_accelerator).get_concrete_function()  # As `fit` does.


def device_of(x: Tensor) -> str:
    kinds = {device.device_type for device in tf.config.list_logical_devices()}
    if "TPU" in kinds or "GPU" not in kinds:
        return "tpu" if "TPU" in kinds else "cpu"
    with tf.init_scope():  # A `tf.device` block may keep the work off the GPU.
        return "cpu" if "CPU" in tf.raw_ops.Empty(shape=[0], dtype=tf.float32).device else "gpu"


def variable_scope_of(model: Any) -> AbstractContextManager[Any]:
    is_outside = not tf.distribute.has_strategy()
    has_own = model.distribute_strategy is not tf.distribute.get_strategy()
    return model.distribute_strategy.scope() if is_outside and has_own else nullcontext()


def may_be_replica_thread() -> bool:
    return tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()


def replica_id() -> Tensor:
    context = tf.distribute.get_replica_context()
    return context.replica_id_in_sync_group if context and tf.distribute.has_strategy() else 0


def replica_count() -> int:
    return tf.distribute.get_strategy().num_replicas_in_sync


def replica_sum(x: Tensor) -> Tensor:
    context = tf.distribute.get_replica_context()
    return context.all_reduce("sum", x) if context and context.num_replicas_in_sync > 1 else x


class _WorkersForKeras(tf.distribute.MultiWorkerMirroredStrategy):
    """The user's strategy, but for the two calls of `reduce` on which Keras's `fit` fails.

    It is a subclass because Keras gathers predictions only from an instance of that class.
    """

    def __init__(self, strategy: Any) -> None:
        # The parent's constructor would join the cluster a second time.
        self._strategy = strategy
        # Variables belong to the user's object, so work has to run in its scope.
        self.scope, self.run, self.gather = strategy.scope, strategy.run, strategy.gather
        self.experimental_distribute_dataset = strategy.experimental_distribute_dataset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)

    def reduce(self, reduce_op: Any, value: Any, axis: int | None) -> Any:
        def local(x: Any) -> Tensor:
            return self._strategy.experimental_local_results(x)[0]

        if tf.nest.is_nested(value):  # The first batch, of which Keras wants only the shapes.
            return tf.nest.map_structure(local, value)
        is_scalar = local(value).shape.rank == 0  # Keras averages each metric over its axis 0.
        return self._strategy.reduce(reduce_op, value, None if is_scalar else axis)


def strategy_for_keras(strategy: Any) -> Any:
    is_multi_worker = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return _WorkersForKeras(strategy) if is_multi_worker else strategy
