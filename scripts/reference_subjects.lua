--- How scripts/reference.lua divides its long sections. Each subject has a title, and Lua patterns for whole names.
--- A name goes to the first subject that matches it, or else under "Others".
---@type table<string, [string, string][]>
return {
  Ops = {
    { "Making tensors", "as_tensor tensor arange empty.* eye full.* l..space new_.* ones.* zeros.* tri._indices" },
    { "Random numbers", "bernoulli multinomial normal rand.*" },
    { "Copies and conversions", "clone contiguous detach to" },
    {
      "Arithmetic",
      "abs add addc.* ceil clamp.* copysign div float_power floor.* fmod frac ldexp lerp mul nan_to_num neg pow "
      .. "reciprocal remainder round r?sqrt sign square sub trunc",
    },
    {
      "Exponentials, angles and special functions",
      "a?cosh? a?sinh? a?tanh? atan2 ...2... erf.* exp2? expm1 %l*gamma hypot log%d* log1p logaddexp logit relu "
      .. "sigmoid sinc xlogy",
    },
    {
      "Comparisons, logic and bits",
      "all allclose any bitwise_.* eq equal f?m..imum fmax fmin [gl][et] heaviside is%l* logical_.* ne signbit where",
    },
    {
      "Reductions and statistics",
      "a?max a?min aminmax argm.. bincount corrcoef count_nonzero cov cdist histc logsumexp mean nanmean nansum norm "
      .. "prod renorm std.* sum.* var.*",
    },
    { "Along a dimension", "cum.* diff logcumsumexp .*softmax" },
    { "Sorting and searching", ".*sort bucketize kthvalue .*median mode .*quantile searchsorted topk unique.*" },
    {
      "Shapes and views",
      "atleast_.d broadcast_.* diagonal expand .*flatten movedim narrow permute ravel reshape select .*squeeze t "
      .. "transpose unfold view",
    },
    {
      "Joining, splitting and rearranging",
      "block_diag cartesian_prod cat chunk diag diag_embed diagflat flip.* meshgrid repeat_interleave roll rot90 "
      .. ".*split .*stack tile tri. unbind",
    },
    { "Indexing", "gather index_.* masked_.* nonzero .*scatter.* take.*" },
    { "Products", "add.* baddbmm b?mm cross dot einsum inner inverse kron matmul mv outer tensordot trace" },
  },
  ["Functions of layers"] = {
    { "Losses", ".*loss.* .*cross_entropy.* kl_div" },
    { "Convolution and pooling", "conv.* .*pool.* .*fold im2col" },
    { "Normalisation", ".*norm normalize channel_affine channel_moments" },
    { "Attention", ".*attention.*" },
    { "Dropout", ".*dropout.*" },
    { "Activations", ".*lu6? .*max .*min .*shrink hard.* .*sigmoid mish soft.* threshold" },
    { "Resampling and padding", "affine_grid grid_sample interpolate pad resample .*shuffle upsample.*" },
  },
  Layers = {
    { "Containers and wrappers", "Module.* Parameter.* Sequential DDP .*Parallel" },
    { "Losses", ".*Loss" },
    { "Convolution and pooling", "Conv.* .*[Pp]ool.* .*[Ff]old" },
    { "Normalisation", ".*Norm.*" },
    { "Attention and recurrence", ".*Attention Transformer.* GRU.* LSTM.* RNN.*" },
    { "Dropout", ".*Dropout.*" },
    { "Activations", ".*LU6? .*max.* .*min .*shrink Hard.* .*Sigmoid Mish Soft.* Tanh Threshold" },
    { "Resampling and padding", ".*Pad.d .*[Ss]huffle Upsampl.*" },
  },
}
