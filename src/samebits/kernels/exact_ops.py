"""The stock ops that are portable as they are. A name stands for all overloads and for the in-place form.

An op with a kernel of its own that is neither here nor in the table is refused, so a new op of a later PyTorch release
is refused too. Ops that PyTorch defines only through other ops (`CompositeImplicitAutograd`) need no entry.
"""

#: They make, view, move or pick values, and compute nothing.
_MOVING = """
_chunk_cat _coalesced _conj _conj_physical _copy_from _copy_from_and_resize _efficientzerotensor _fw_primal _indices
_lazy_clone _local_scalar_dense _make_dual _neg_view _new_zeros_with_same_feature_meta _pack_padded_sequence _pin_memory
_reshape_alias _reshape _resize_output _stack _to_copy _unsafe_index _unsafe_masked_index _unsafe_view _values alias
as_strided as_strided_scatter block_diag cat channel_shuffle clone complex conj_physical constant_pad_nd copy detach
diag_embed diagonal diagonal_backward diagonal_scatter embedding empty empty_like empty_permuted empty_strided expand
eye fill flip from_file full full_like gather im2col index index_fill index_select indices lift lift_fresh masked_fill
masked_scatter masked_scatter_backward masked_select narrow native_channel_shuffle new_empty new_empty_strided new_full
new_ones new_zeros ones ones_like permute pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d
reflection_pad3d repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d resize resize_as roll
rot90 scalar_tensor select select_backward select_scatter set slice slice_backward slice_inverse slice_scatter split
split_with_sizes squeeze stack t take transpose tril tril_indices triu triu_indices unbind unfold unsafe_split
unsafe_split_with_sizes unsqueeze values view view_as_complex view_as_real where zero zeros zeros_like
_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _to_sparse _to_sparse_csc _to_sparse_csr
ccol_indices col_indices crow_indices row_indices sparse_compressed_tensor sparse_coo_tensor
"""

#: They answer questions about tensors, or compute with integers and comparisons alone.
_DECIDING = """
__ilshift__ __irshift__ __lshift__ __rshift__ _assert_async _assert_scalar _assert_tensor_metadata
_convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo _cummax_helper _cummin_helper _dimI _dimV
_functional_assert_async _functional_assert_scalar _fused_sdp_choice _has_same_storage_numel _int_mm _is_all_true
_is_any_true _linalg_check_errors _make_dep_token _nnz _print _unique _unique2 _validate_compressed_sparse_indices
adaptive_max_pool2d adaptive_max_pool3d all any argmax argmin bitwise_and bitwise_left_shift bitwise_not bitwise_or
bitwise_right_shift bitwise_xor bucketize count_nonzero cummax cummin dense_dim eq equal gcd ge gt hash_tensor heaviside
is_coalesced is_pinned is_same_size is_set_to isin isinf isnan isneginf isposinf lcm le logical_and logical_not
logical_or logical_xor lt max_pool2d_with_indices max_pool3d_with_indices median nanmedian ne nonzero nonzero_static
randperm record_stream searchsorted signbit sparse_dim sym_constrain_range sym_constrain_range_for_size
unique_consecutive unique_dim unique_dim_consecutive
"""

#: Each result is exact, or one IEEE 754 operation, or a plain sum in an order that the shapes fix.
_ROUNDING_ONE_WAY = """
_amp_foreach_non_finite_check_and_unscale _amp_update_scale adaptive_max_pool2d_backward adaptive_max_pool3d_backward
bincount ceil col2im copysign floor frac fractional_max_pool2d fractional_max_pool2d_backward fractional_max_pool3d
fractional_max_pool3d_backward frexp max_pool2d_with_indices_backward max_pool3d_with_indices_backward nan_to_num neg
nextafter reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
replication_pad2d_backward replication_pad3d_backward sign threshold threshold_backward trunc unfold_backward
"""

#: Their kernels only call other ops, which are then ours or refused in their turn.
_CALLING_OTHERS = """
_batch_norm_no_update _batch_norm_with_update_functional _grouped_mm _index_put_impl _native_batch_norm_legit_functional
_native_batch_norm_legit_no_training _safe_softmax _trilinear _unsafe_index_put _unsafe_masked_index_put_accumulate
adaptive_avg_pool1d affine_grid_generator allclose avg_pool1d bartlett_window binary_cross_entropy_with_logits
blackman_window celu conv_tbc convolution deg2rad dist fft_fftfreq fft_rfftfreq hamming_window hann_window index_put
ldexp linalg_pinv log_softmax logcumsumexp logsumexp mv normal_functional rad2deg rand rand_like randint randint_like
randn randn_like rrelu_with_noise_backward rrelu_with_noise_functional soft_margin_loss soft_margin_loss_backward
softmax
"""

EXACT = frozenset((_MOVING + _DECIDING + _ROUNDING_ONE_WAY).split())
CALLING_OTHERS = frozenset(_CALLING_OTHERS.split())

#: Collectives and profiling. The sum of an all-reduce depends on the number of ranks, but not on the processor.
NAMESPACES = frozenset({"c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "profiler", "samebits"})
NAMESPACES |= {"image"}  # torchvision's codecs, which compute with integers.
#: Where an op with one kernel for all devices is known to only call other ops.
PYTORCHS_OWN = frozenset({"aten", "prim", "prims", "quantized", "_quantized", "sparse", "mkldnn", "c10d_functional"})
PYTORCHS_OWN |= {"symm_mem", "inductor", "_inductor_test", "_test"}
