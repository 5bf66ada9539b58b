"""The ATen operators that a graph may name. An entry also admits its in-place form.

Left out on purpose: files, printing and collectives; `as_strided`, `set_` and `resize_`, which
reach raw storage; kernels that trust their callers to check bounds; and operators whose result's
shape depends on the data in a way that has no bound, since their memory cannot be planned.
"""

_ELEMENTWISE = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arcsin arctan arctan2 asin asinh atan
    atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
    bitwise_xor ceil clamp clamp_max clamp_min clip copysign cos cosh deg2rad digamma div divide eq
    erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac ge greater greater_equal
    gt heaviside hypot isclose isfinite isin isinf isnan isneginf isposinf le lerp less less_equal
    lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor
    logit lt masked_fill maximum minimum mul multiply nan_to_num ne neg negative not_equal positive
    pow rad2deg reciprocal remainder round rsqrt rsub sgn sign signbit sin sinc sinh special_entr
    special_erf special_erfc special_expit special_expm1 special_gammaln special_log1p
    special_log_ndtr special_logit special_ndtr special_xlog1py special_xlogy sqrt square sub
    subtract tan tanh true_divide trunc where xlogy __and__ __iand__ __or__ __ior__ __xor__ __ixor__
    __lshift__ __rshift__
"""
_ACTIVATIONS = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax
    mish prelu relu relu6 rrelu selu sigmoid silu softmax softplus softshrink threshold
"""
_REDUCTIONS = """
    all amax amin aminmax any argmax argmin argsort bucketize count_nonzero cummax cummin cumprod
    cumsum diff kthvalue linalg_matrix_norm linalg_norm linalg_vector_norm logcumsumexp logsumexp
    max mean median min nanmean nansum norm prod searchsorted sort std std_mean sum topk trace var
    var_mean
"""
_LINEAR_ALGEBRA = """
    addbmm addmm addmv baddbmm bilinear bmm cdist cosine_similarity cross dot einsum inner kron
    linalg_cross linalg_matmul linalg_vecdot linear matmul mm mv outer pairwise_distance tensordot
    vdot complex conj fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_irfft fft_irfft2
    fft_irfftn fft_rfft fft_rfft2 fft_rfftn imag polar real view_as_complex view_as_real
    cholesky_solve det inverse linalg_cholesky linalg_det linalg_eigh linalg_eigvalsh linalg_inv
    linalg_qr linalg_slogdet linalg_solve linalg_solve_triangular linalg_svd linalg_svdvals logdet
"""
_LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d affine_grid_generator alpha_dropout avg_pool1d
    avg_pool2d avg_pool3d batch_norm channel_shuffle col2im constant_pad_nd conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d convolution dropout embedding embedding_bag
    feature_alpha_dropout feature_dropout grid_sampler group_norm gru gru_cell im2col instance_norm
    layer_norm lstm lstm_cell max_pool1d max_pool1d_with_indices max_pool2d max_pool2d_with_indices
    max_pool3d max_pool3d_with_indices one_hot pad pixel_shuffle pixel_unshuffle rms_norm rnn_relu
    rnn_relu_cell rnn_tanh rnn_tanh_cell scaled_dot_product_attention upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d _weight_norm
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss
    hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss
    nll_loss nll_loss_nd poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
_REARRANGING = """
    alias atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to cat chunk clone
    column_stack concat concatenate contiguous copy detach diag diag_embed diagonal expand expand_as
    fill fill_diagonal flatten flip fliplr flipud gather hstack index index_add index_copy
    index_fill index_put index_select lift_fresh_copy masked_scatter meshgrid mH moveaxis movedim mT
    narrow numpy_T permute ravel repeat repeat_interleave reshape reshape_as roll rot90 scatter
    scatter_add scatter_reduce select select_scatter slice slice_scatter split split_with_sizes
    squeeze stack swapaxes swapdims t take_along_dim tensor_split tile to transpose tril triu
    type_as unbind unflatten unfold unsafe_chunk unsqueeze view view_as vstack zero _to_copy
    adjoint matrix_H
"""
_FACTORIES = """
    arange bernoulli empty empty_like exponential eye full full_like hann_window linspace logspace
    multinomial new_empty new_full new_ones new_zeros normal ones ones_like rand rand_like randint
    randint_like randn randn_like randperm scalar_tensor uniform zeros zeros_like
"""

_SINCE_VERSION_2 = """
    argwhere masked_select nonzero nonzero_numpy bincount histc
    ctc_loss fractional_max_pool2d fractional_max_pool3d max_unpool2d max_unpool3d
    multilabel_margin_loss
    binomial cauchy geometric log_normal poisson random _sample_dirichlet _standard_gamma
"""

_ARITHMETIC = _ELEMENTWISE + _ACTIVATIONS + _REDUCTIONS + _LINEAR_ALGEBRA
_VERSION_1 = frozenset((_ARITHMETIC + _LAYERS + _LOSSES + _REARRANGING + _FACTORIES).split())
ALLOWED = _VERSION_1 | frozenset(_SINCE_VERSION_2.split())

GETITEM, CHOOSE, GROUPED_MM = "getitem", "choose", "grouped_mm"
"""The operators that are not ATen's."""
NEGATION = "logical_not.default"
"""It gives the condition of an `else`."""

_SELECTIONS = "argwhere masked_select nonzero nonzero_numpy where"
SELECTIONS = frozenset(f"{family}.default" for family in _SELECTIONS.split())
"""Their results are as long as the data makes them, and at most as long as their mask."""

_OWN_KERNELS = "complex conj cosine_similarity cross imag kron linalg_cross linalg_vecdot outer"
_OWN_KERNELS += " pairwise_distance polar real view_as_complex view_as_real"
_LIBRARY_LAYERS = ("conv", "gru", "lstm", "rnn", "scaled_dot_product_attention", "affine_grid")
BY_LIBRARY = frozenset(
    {GROUPED_MM, *_LINEAR_ALGEBRA.split()}.difference(_OWN_KERNELS.split())
    | {family for family in _LAYERS.split() if family.startswith(_LIBRARY_LAYERS)}
)
"""A library such as BLAS or cuDNN runs these, and picks its kernel by their sizes."""

# Overloads that reinterpret bytes, or whose result's shape depends on the data.
_UNSAFE_OVERLOADS = """
    view.dtype narrow.Tensor repeat_interleave.Tensor repeat_interleave.self_Tensor
    tensor_split.tensor_indices_or_sections lstm.data gru.data rnn_relu.data rnn_tanh.data
"""
REFUSED = frozenset(_UNSAFE_OVERLOADS.split())


def is_in_version_1(name: str) -> bool:
    family = name.partition(".")[0]
    listed = family in _VERSION_1 or family.removesuffix("_") in _VERSION_1
    return name == GETITEM or (listed and name not in SELECTIONS)


BY_VECTOR_LIBRARY = frozenset(
    f"{name}.default" for name in ("gelu", "exp", "tanh", "erf", "log", "sqrt", "sin", "cos")
)
"""A library computes these value by value, so their bits depend on the machine and not the size."""
