"""The one table from a vendor's target to plain ops, and the pass that applies it.

A call becomes a fusion of the same name, so it runs, costs and draws as what it is. One whose configuration
is not known becomes a stand-in, which is refused by name when it is run.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import partial

from hloom import ops
from hloom.errors import InvalidError, UnsupportedError
from hloom.ir import Computation, Instruction, Module, Shape
from hloom.ops.asynchronous import synchronous
from hloom.ops.custom import STAND_IN
from hloom.ops.verifier import verify
from hloom.passes.expand.vendors import (
    activations,
    attention,
    block_scales,
    cublas,
    cudnn,
    kernels,
    norms,
    solvers,
    sparse,
    tenstorrent,
)
from hloom.passes.expand.vendors.call import Call, Meaning
from hloom.passes.substitution import substituted

_MARKERS = (
    # XLA and the TPU.
    "AssumeGatherIndicesInBound", "GatherScatterIndicesBitpacked", "PinToDevice", "PinToDeviceSram",
    # Neuron.
    "AwsNeuronTransferWithStaticRing",
    *(f"AwsNeuronModuleMarker{end}-{way}" for end in ("Start", "End") for way in ("Forward", "Backward")),
    # tt-xla.
    "tt.mark_argument", "tt.sharding_constraint", "tt.weight_dtype_override",
)  # fmt: skip
_SORTS = (
    "__cub$DeviceRadixSort", "__cub$DeviceRadixSortUnassignedScratchSize",
    "xla.gpu.ext.cub_sort_keys", "xla.gpu.ext.cub_sort_pairs", "xla.gpu.ext.cub_sort_unassigned_scratch_size",
)  # fmt: skip
_OF_JAXLIB: dict[str, Meaning] = {
    "solver_getrf_ffi": solvers.in_columns(solvers.getrf),
    "solver_potrf_ffi": solvers.in_columns(solvers.potrf),
    "solver_geqrf_ffi": solvers.in_columns(solvers.qr),
    "solver_orgqr_ffi": solvers.in_columns(solvers.householder_product),
    "solver_syevd_ffi": solvers.in_columns(solvers.syevd),
    "solver_gesvd_ffi": solvers.in_columns(partial(solvers.gesvd, gives_adjoint=True)),
    "solver_gesdd_ffi": solvers.in_columns(partial(solvers.gesvd, gives_adjoint=True)),
    "solver_gesvdj_ffi": solvers.in_columns(partial(solvers.gesvd, gives_adjoint=False)),
    "solver_gesvdp_ffi": solvers.in_columns(partial(solvers.gesvd, gives_adjoint=False)),
    "_lu_pivots_to_permutation": solvers.pivots_to_permutation,
    "_threefry2x32_ffi": kernels.threefry,
    "_threefry2x32": kernels.threefry,
}
"""Each follows the name of a GPU's toolkit."""

MEANINGS: dict[str, Meaning] = {
    **dict.fromkeys(_MARKERS, kernels.marker),
    **dict.fromkeys(_SORTS, kernels.radix_sort),
    **{kit + name: meaning for kit in ("cu", "hip", "oneapi") for name, meaning in _OF_JAXLIB.items()},
    **{
        f"__cudnn$fmha{bias}Softmax{dropout}{way}": partial(meaning, has_bias=bool(bias))
        for bias in ("", "ScaleBias")
        for dropout in ("", "Dropout")
        for way, meaning in (("", attention.attention), ("Backward", attention.gradients))
    },
    "__cublas$gemm": cublas.product,
    "__cublas$lt$matmul": cublas.product,
    "__cublas$lt$matmul$f8": cublas.scaled_product,
    "__cublas$triangularSolve": cublas.triangular_solve,
    "__cudnn$convForward": cudnn.convolution,
    "__cudnn$convBiasActivationForward": cudnn.convolution,
    "__cudnn$convBackwardInput": cudnn.input_gradient,
    "__cudnn$convBackwardFilter": cudnn.kernel_gradient,
    "__cudnn$convForwardGraph": cudnn.convolution_graph,
    "__cudnn$norm": norms.layer_norm,
    "__cudnn$batchNormalizationForwardInference": norms.batch_norm,
    "__cudnn$batchNormalizationForwardTraining": norms.batch_norm_training,
    "__cudnn$batchNormalizationBackward": norms.batch_norm_gradients,
    "__cudnn$fusion": kernels.own_computation,
    "__cudnn$blockScaledDot": block_scales.cudnn_product,
    "__op$block_scaled_dot": block_scales.product,
    "__op$quantize": block_scales.quantize,
    "__op$dequantize": block_scales.dequantize,
    "xla.gpu.ext.cub_scan": kernels.prefix_sums,
    "xla.gpu.ext.cub_scan_unassigned_scratch_size": kernels.prefix_sums,
    "__cusolver$cholesky": solvers.cholesky_with_workspace,
    "__gpu$TopK": kernels.top_k,
    "Eigh": solvers.expanded_eigh,
    "Qr": solvers.qr,
    "ProductOfElementaryHouseholderReflectors": solvers.householder_product,
    "LuDecomposition": solvers.expanded_lu,
    "AllocateBuffer": kernels.uninitialised,
    "ConcatBitcast": kernels.joined_slices,
    **{
        f"{platform}_{name}_ffi": kernels.elementwise(activations.named(name))
        for platform in ("cpu", "cu", "hip")
        for name in ("lgamma", "digamma")
    },
    "cpu_csr_sparse_dense_ffi": sparse.csr_product,
    "AwsNeuronErf": kernels.elementwise(activations.named("erf")),
    "AwsNeuronGelu": kernels.elementwise(activations.gelu),
    "AwsNeuronGeluApprxTanh": kernels.elementwise(activations.gelu_by_tanh),
    "AwsNeuronGeluBackward": kernels.elementwise(activations.gelu_derivative),
    "AwsNeuronSilu": kernels.elementwise(activations.silu),
    "AwsNeuronSoftmax": kernels.softmax,
    "AwsNeuronSoftmaxBackward": kernels.softmax_gradient,
    "AwsNeuronRmsNorm": kernels.rms_norm,
    "AwsNeuronArgMax": partial(kernels.position_of_extreme, direction="GT"),
    "AwsNeuronArgMin": partial(kernels.position_of_extreme, direction="LT"),
    "AwsNeuronTopK": kernels.top_k,
    "tt.scaled_dot_product_attention": tenstorrent.attention,
    "tt.scaled_dot_product_attention_decode": tenstorrent.decoding,
    "tt.paged_scaled_dot_product_attention_decode": tenstorrent.paged_decoding,
    "tt.chunked_scaled_dot_product_attention": tenstorrent.chunked_attention,
    "tt.update_cache": tenstorrent.cache_update,
    "tt.fill_cache": tenstorrent.cache_update,
    "tt.paged_update_cache": tenstorrent.paged_update,
    "tt.paged_fill_cache": tenstorrent.paged_fill,
}
_MISFITS = (InvalidError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
"""What a meaning raises on operands or settings of another number, rank or type than its vendor takes."""


def expand_vendor_calls(module: Module, spared: Container[str] = ()) -> Module:
    """For a verified module. The `spared` targets have an implementation of the user's."""
    calls: dict[Instruction, bool] = {}
    """For each, whether its results are only read one by one."""
    last_read: dict[Instruction, int] = {}
    for computation in module.computations():
        for node in computation.instructions:
            op = node.op
            for operand in node.operands if calls else ():
                if operand in calls and isinstance(op, ops.GetTupleElement):
                    last_read[operand] = max(last_read.get(operand, 0), op.index)
                elif operand in calls:
                    calls[operand] = False
            work = op.work if isinstance(op, ops.AsyncStart) else op
            target = work.custom_call_target if isinstance(work, ops.CustomCall) else ""
            if target in MEANINGS and target not in spared:
                if work is not op:
                    return expand_vendor_calls(replace(synchronous(module), unused=()), spared)
                calls[node] = node is not computation.root and not node.sharding

    def change(old: Instruction, new: Instruction) -> Instruction:
        if old not in calls:
            return new
        return _expanded(new, last_read.get(old, 0) + 1 if calls[old] else len(old.shape.elements))

    return substituted(module, change) if calls else module


def _expanded(node: Instruction, used: int) -> Instruction:
    """`used` counts the results, from the first, that must be given."""
    op = node.op
    assert isinstance(op, ops.CustomCall)
    meaning = MEANINGS[op.custom_call_target]
    if meaning is kernels.marker and [x.shape for x in node.operands] == [node.shape]:
        (operand,) = node.operands
        is_same = not node.sharding and not node.shape.is_tuple and operand.shape.layout == node.shape.layout
        return operand if is_same else replace(node, op=ops.Copy(), verbatim=_notes(node))
    try:
        function = _function(Call(node, op), meaning, used)
    except UnsupportedError as refusal:
        why = refusal.message
    except _MISFITS:
        why = "with these shapes and settings"
    else:
        elements = node.shape.elements[: len(function.root.shape.elements)]
        shape = Shape.tuple_of(elements) if node.shape.is_tuple else node.shape
        return replace(
            node, op=ops.Fusion(kind="kCustom", calls=function), shape=shape, verbatim=_notes(node)
        )
    return replace(node, op=replace(op, custom_call_target=f"{STAND_IN}{op.custom_call_target} {why[:80]}"))


def _notes(node: Instruction) -> tuple[tuple[str, str], ...]:
    return tuple((name, text) for name, text in node.verbatim if name in ("metadata", "frontend_attributes"))


def _function(call: Call, meaning: Meaning, used: int) -> Computation:
    op = call.op
    if op.called and meaning not in (kernels.top_k, kernels.own_computation):
        raise UnsupportedError("with a computation of its own")
    values = list(meaning(call))
    call.refuse_other_settings()
    workspaces = call.results[len(values) :]
    if len(values) > len(call.results) or any(
        shape.type.bits != 8 or shape.rank != 1 for shape in workspaces
    ):
        raise UnsupportedError(f"with {len(call.results)} results")
    values += [call.full(0, shape) for shape in call.results[len(values) : used]]
    values = [_fitted(call, value, shape) for value, shape in zip(values, call.results)]
    function = call.finish(
        op.custom_call_target, call.pack(values) if call.node.shape.is_tuple else values[0]
    )
    verify(Module(function.name, function))
    return function


def _fitted(call: Call, value: Instruction, shape: Shape) -> Instruction:
    """Libraries add and drop dimensions of size 1 freely."""
    if [size for size in value.shape.dims if size != 1] != [size for size in shape.dims if size != 1]:
        raise UnsupportedError(f"with the result {shape}, where {value.shape} is due")
    return call.convert(call.reshape(value, shape.dims), shape.type)
