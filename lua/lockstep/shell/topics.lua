--- Help for the functions whose declaration or comment does not give it. An entry that has no text of its own only
--- spells out the arguments, which go on in lines that are indented by four.
local TOPICS = [[
lk.tensor(data, { dtype, device, requires_grad })
  A tensor from a number or nested lists of them. Numbers become float32 unless dtype says otherwise.
lk.is_tensor(value)
  Whether it is a tensor.
lk.is_grad_enabled()
  Whether ops record a graph here: false inside lk.no_grad.
lk.is_autocast_enabled()
  Whether this is inside lk.autocast.
lk.initial_seed()
  The seed of this rank's random stream.
lk.time()
  Seconds on a clock that never goes back.
lk.sleep(seconds)
  Waits that long.
lk.synchronize(device)
  Waits for the work that is queued on a GPU, and raises any error that it met.
lk.device_count(type)
  The number of "cuda" devices and, if there are none, the reason.
lk.get_num_threads()
  The threads of large CPU ops.
lk.set_num_threads(count)
  Sets the threads of large CPU ops.
lk.memory_stats(device)
  The live, cached and peak bytes of tensors, and the allocations that the cache had to make.
lk.set_memory_limit(bytes, device)
  Caps live plus cached bytes; nil lifts the cap. Running out is an error that a script can catch.
lk.empty_cache(device)
  Returns cached memory to the system.
lk.repro({ title, source, ranks, faulty, expect, right, symptom, fix })
lk.session({ ranks, seed, script, line... })

x:item()
  The only element, as a Lua value.
x:tolist()
  The elements, as nested Lua lists.
x:size(dim)
  The length of a dimension, counted from 1, or with none the shape.
x:dim()
  The number of dimensions.
x:numel()
  The number of elements.
x:element_size()
  The bytes of one element.
x:is_contiguous()
  Whether the elements lie in row-major order with no gaps.
x:is_floating_point()
  Whether the dtype is float32, float64, bfloat16 or float16.
x:free()
  Lets go of the memory now, without waiting for the collector. Any later use is an error.
x:backward({ gradient, retain_graph })
  Adds to the grad of every leaf that this depends on. A tensor of several elements needs a gradient.
x:retain_grad()
  Makes backward keep this result's gradient in its grad, as it does a leaf's.
x:requires_grad_(required = true)
  Sets whether a leaf gets a gradient, and returns it.
x:float()
  x:to("float32").
x:double()
  x:to("float64").
x:half()
  x:to("float16").
x:bfloat16()
  x:to("bfloat16").
x:long()
  x:to("int64").
x:int()
  x:to("int32").
x:byte()
  x:to("uint8").
x:bool()
  x:to("bool").
x:cpu()
  x:to("cpu").
x:cuda()
  x:to("cuda").
x:type_as(other)
  x:to(other.dtype, other.device).
x:dot(other)
  The inner product of two vectors.
x:mm(other)
  The product of two matrices.
x:bmm(other)
  The products of two batches of matrices.
x:view_as(other)
  x:view(other.shape).
x:reshape_as(other)
  x:reshape(other.shape).
x:expand_as(other)
  x:expand(other.shape).

lk.autograd.Function({ name, forward, backward, communicates })
  An op with a gradient of your own. forward(ctx, ...) may call ctx:save_for_backward(...), and
  backward(ctx, grad...) returns one value for each argument, tensor or not.
lk.autograd.grad(output, inputs, { gradient or grad_outputs, retain_graph, allow_unused, create_graph = false })
lk.autograd.gradcheck(fn, inputs, { eps = 1e-6, atol = 1e-5, rtol = 1e-3, raise_exception = true })
ctx:save_for_backward(tensor, ...)

dist.all_reduce(tensor, { op = "sum", group, async })
  Combines the ranks' tensors in place, and returns the tensor. op is sum, avg, max, min or product.
  With async, every collective returns a handle whose :wait() gives the result.
dist.reduce(tensor, { dst = 0, op = "sum", group, async })
  Combines the ranks' tensors in place on dst. The others do not change.
dist.broadcast(tensor, { src = 0, group, async })
  Copies the tensor of src into every rank's, and returns it.
dist.all_gather(tensor, { return_sizes, group, async })
  Every rank's rows, joined in rank order. Differentiable. return_sizes adds each rank's number of rows.
dist.gather(tensor, { dst = 0, return_sizes, group, async })
  Every rank's rows, joined in rank order on dst, and nil elsewhere.
dist.scatter(tensor, { src = 0, group, async })
  This rank's equal part of the rows of src. The other ranks' tensors only name a device, and may be nil.
dist.reduce_scatter(tensor, { op = "sum", group, async })
  This rank's equal part of the rows of the reduction.
dist.all_to_all(tensor, { group, async })
  This rank's equal part of every rank's rows, joined in rank order.
dist.barrier({ group, async })
  Waits until every rank has called it.
dist.broadcast_object(value, { src = 0, group, async })
store:set(key, value)
  Sets a key to a string.
store:wait(keys, timeout)
  Waits until all the keys are set.
store:num_keys()
  The number of keys.
store:set_timeout(seconds)
  Sets how long get and wait do wait.
dist.world_size(group)
  The number of ranks in the job, or in a group.
dist.device()
  This rank's device: "cpu", or its GPU.
dist.stats()
  A table whose field collectives counts this rank's calls.
dist.init({ backend, store, rank, world_size, timeout = 600 })
dist.catch_sigterm({ grace = 30 })
  Puts SIGTERM, Ctrl-C and a hang-up off until sigterm:received() asks, so that all ranks can stop at one step. The
  launcher waits grace seconds before it kills the rank. A second Ctrl-C ends it at once.
dist.save_checkpoint(path, state, { check_finite = true })
dist.load_checkpoint(path, objects, { missing_ok, new_settings, merge })
dist.verify({ model, loss, batch, optimizer, rtol, quiet })
dist.fault({ action, rank, at = 1, collective, seconds })
dist.FileStore(path, { world_size, timeout = 300 })
dist.TCPStore(host, port, { world_size, is_master, timeout = 300 })

module:init(...)
  A class defines this to make its parameters and layers. It gets the constructor's arguments.
module:forward(...)
  A class defines this. Call the module itself, so that its hooks run.
module:parameters()
  An array of the parameters here and below, with a tied weight once.
module:buffers()
  An array of the buffers here and below.
module:children()
  An array of the modules directly below.
module:modules()
  An array of this module and all below it.
module:named_parameters()
  An iterator over the name and value of each parameter, in order.
module:named_buffers()
  An iterator over the name and value of each buffer, in order.
module:named_children()
  An iterator over the name and value of each module directly below.
module:named_modules()
  An iterator over the name and value of this module and all below it.
module:train(mode = true)
  Sets training here and below, which dropout and batch norm heed. Returns the module.
module:eval()
  module:train(false).
module:requires_grad_(required = true)
  Unfreezes or freezes every parameter. Returns the module.
module:register_forward_pre_hook(hook, { prepend })
  Calls hook(module, inputs) before forward. What it returns replaces the inputs. The handle has :remove().
module:register_forward_hook(hook, { prepend })
  Calls hook(module, inputs, outputs...) after forward. What it returns replaces them. The handle has :remove().
module:to(device or dtype)
module:register_buffer(name, tensor, { persistent = true })
module:load_state_dict(tensors, { strict = true })
seq:append(layer)
  Adds a layer or a function at the end. Returns the Sequential.
list:append(module)
  Adds a module at the end. Returns the ModuleList.
list:insert(position, module)
  Adds a module at a position, counted from 1. Returns the ModuleList.
dict:update(modules)
  Adds the modules of a table, in order of name.
dict:keys()
  An array of the ModuleDict's names, in order.
dict:values()
  An array of its modules, in order.
norm:reset_running_stats()
  Returns a batch normalisation's running statistics to mean 0 and variance 1.

nn.Module()
  The base of every layer. nn.Module:extend(name) makes a class.
nn.DDP(module, { bucket_cap_mb = 25, find_unused_parameters, static_graph, broadcast_buffers, process_group,
    average = "items", allow_unsynced_step, check_finite, same_draws, same_inputs })
  Starts every rank from rank 0's weights, and averages gradients over the ranks during backward.
  average = "ranks" gives each rank's mean loss equal weight, whatever its count. allow_unsynced_step permits a step on
  unreduced gradients. A step refuses a gradient that is not finite; check_finite = true fails the backward instead, and
  false permits it. same_draws keeps the random draws inside forward equal, and same_inputs permits equal batches.
ddp:init(module, ...)
  What nn.DDP calls.
ddp:forward(...)
  Runs the module, and prepares to reduce in backward. Call the wrapper itself, so that its hooks run.
ddp:register_comm_hook(hook)
ddp:buckets()
  An array, in launch order, of { names, bytes }.
nn.Parameter(tensor, { requires_grad = true })
nn.Linear(in_features, out_features, { bias = true, device, dtype })
nn.DataParallel(module, { devices or device_ids, output_device, dim = 1 })
nn.utils.clip_grad_norm_(parameters, max_norm, { norm_type = 2, error_if_nonfinite })
nn.parallel.scatter(value, devices, { dim = 1 })
nn.parallel.replicate(module, devices)
  A copy of the module on each device, whose gradients flow back to the original.
nn.Identity()
  Returns its input.
nn.ReLU(inplace)
  max(x, 0). No layer works in place. With inplace, using its input in the graph afterwards is an error.
nn.LeakyReLU(negative_slope = 0.01, inplace)
  x where it is positive, and negative_slope times x elsewhere.
nn.Softplus(beta = 1, threshold = 20)
  A smooth ReLU: log(1 + exp(beta x)) / beta.
nn.GELU(approximate = "none")
  x times the normal distribution function of x, or with "tanh" an approximation.
nn.SiLU(inplace)
  x times sigmoid(x).
nn.Sigmoid()
  1 / (1 + exp(-x)).
nn.Tanh()
  The hyperbolic tangent.
nn.Softmax(dim)
  Exponentials, scaled to sum to 1 along a dimension.
nn.LogSoftmax(dim)
  The logarithm of the softmax along a dimension.
nn.Dropout(p = 0.5, inplace)
  In training, zeroes each element with chance p, and scales the rest by 1 / (1 - p).
nn.Dropout2d(p = 0.5, inplace)
  Dropout of whole channels.
nn.Flatten(start_dim = 2, end_dim = -1)
  Merges dimensions; by default, all but the batch.
nn.CrossEntropyLoss({ weight, ignore_index, reduction = "mean", label_smoothing })
  loss(logits, target), where labels count from 0.
nn.NLLLoss({ weight, ignore_index, reduction = "mean" })
  loss(log_probabilities, target), where labels count from 0.
nn.L1Loss({ reduction = "mean" })
  loss(input, target): the absolute difference.
nn.SmoothL1Loss({ reduction = "mean", beta = 1 })
  loss(input, target): the absolute difference, but a parabola within beta of the target.
nn.BCELoss({ weight, reduction = "mean" })
  loss(probabilities, target): binary cross entropy.
nn.BCEWithLogitsLoss({ weight, reduction = "mean", pos_weight })
  loss(logits, target): binary cross entropy of the sigmoid, computed stably.
nn.MSELoss({ reduction = "mean" })
  loss(input, target): the squared difference.
nn.Embedding(num_embeddings, embedding_dim, { padding_idx, sparse = false, device, dtype })
nn.LayerNorm(normalized_shape, { eps = 1e-5, elementwise_affine = true, bias = true, device, dtype })
  Brings the last dimensions to mean 0 and variance 1, then scales and shifts them.
nn.RMSNorm(normalized_shape, { eps, elementwise_affine = true, device, dtype })
  Divides the last dimensions by their root mean square, then scales them.
nn.BatchNorm1d(num_features, { eps = 1e-5, momentum = 0.1, affine = true, track_running_stats = true, bias = true,
    device, dtype })
  Normalises each channel of [batch, channels] or [batch, channels, length] over this rank's batch. With false as
  momentum, the running statistics are plain averages.
nn.BatchNorm2d(num_features, { eps = 1e-5, momentum = 0.1, affine = true, track_running_stats = true, bias = true,
    device, dtype })
  Normalises each channel of [batch, channels, height, width] over this rank's batch.
nn.SyncBatchNorm(num_features, { eps = 1e-5, momentum = 0.1, affine = true, track_running_stats = true, process_group,
    bias = true, device, dtype })
nn.Conv2d(in_channels, out_channels, kernel_size, { stride = 1, padding = 0, dilation = 1, groups = 1, bias = true,
    padding_mode = "zeros", device, dtype })
  Slides filters over images. Each size is a number or a pair, and padding may also be "same" or "valid".
  padding_mode may also be "reflect", "replicate" or "circular".
nn.MaxPool2d(kernel_size, { stride, padding = 0, dilation = 1, return_indices, ceil_mode })
  The greatest value of each window. The stride is the kernel's size unless it is given.
nn.AvgPool2d(kernel_size, { stride, padding = 0, ceil_mode, count_include_pad = true, divisor_override })
  The mean of each window. The stride is the kernel's size unless it is given.
nn.AdaptiveMaxPool2d(output_size, { return_indices })
  The greatest value of each window, with windows that give this size.
nn.AdaptiveAvgPool2d(output_size)
  The mean of each window, with windows that give this size.
nn.LSTM(input_size, hidden_size, { num_layers = 1, bias = true, batch_first, dropout = 0, bidirectional, device,
    dtype })
nn.GRU(input_size, hidden_size, { num_layers = 1, bias = true, batch_first, dropout = 0, bidirectional, device,
    dtype })
nn.parallel.gather(outputs, device, { dim = 1 })
nn.Sequential(layer, ...)
F.batch_norm(x, running_mean, running_var, { weight, bias, training = false, momentum = 0.1, eps = 1e-5 })

nn.init.constant_(tensor, val)
  Fills it with a number.
nn.init.zeros_(tensor)
  Fills it with 0.
nn.init.ones_(tensor)
  Fills it with 1.
nn.init.eye_(tensor)
  Makes a matrix the identity.
nn.init.uniform_(tensor, a = 0, b = 1)
  Draws evenly from a to b.
nn.init.normal_(tensor, mean = 0, std = 1)
  Draws from a normal distribution.
nn.init.trunc_normal_(tensor, mean = 0, std = 1, a = -2, b = 2)
  Draws from the part of a normal distribution that lies from a to b.
nn.init.xavier_uniform_(tensor, gain = 1)
  Draws evenly, with a deviation of gain * sqrt(2 / (fan_in + fan_out)).
nn.init.xavier_normal_(tensor, gain = 1)
  Draws normally, with a deviation of gain * sqrt(2 / (fan_in + fan_out)).
nn.init.kaiming_uniform_(tensor, a = 0, mode = "fan_in", nonlinearity = "leaky_relu")
  Draws evenly, with a deviation of the nonlinearity's gain / sqrt(fan).
nn.init.kaiming_normal_(tensor, a = 0, mode = "fan_in", nonlinearity = "leaky_relu")
  Draws normally, with a deviation of the nonlinearity's gain / sqrt(fan).
nn.init.orthogonal_(tensor, gain = 1)
  Draws orthonormal rows, or columns if there are fewer of those, and scales them.

optim.SGD(parameters, { lr = 1e-3, momentum = 0, dampening = 0, weight_decay = 0, nesterov = false, per_rank = false })
  Gradient descent. parameters is an array of tensors, or of groups { params, lr, ... }.
optim.Adam(parameters, { lr = 1e-3, betas = { 0.9, 0.999 }, eps = 1e-8, weight_decay = 0, per_rank = false })
  Adam, with weight decay added to the gradient.
optim.AdamW(parameters, { lr = 1e-3, betas = { 0.9, 0.999 }, eps = 1e-8, weight_decay = 0.01, per_rank = false })
  Adam, with weight decay applied to the weights.
schedule:state_dict()
  Its settings and its position. Functions are no part of it.
opt:load_state_dict(state)
  Restores what state_dict gave. On an error, nothing has changed.
optim.lr_scheduler.StepLR(optimizer, step_size, { gamma = 0.1 })
  Multiplies the rate by gamma every step_size steps.
optim.lr_scheduler.MultiStepLR(optimizer, milestones, { gamma = 0.1 })
  Multiplies the rate by gamma at each milestone.
optim.lr_scheduler.ExponentialLR(optimizer, gamma)
  Multiplies the rate by gamma at every step.
optim.lr_scheduler.ConstantLR(optimizer, { factor = 1 / 3, total_iters = 5 })
  Scales the rate for the first total_iters steps.
optim.lr_scheduler.LinearLR(optimizer, { start_factor = 1 / 3, end_factor = 1, total_iters = 5 })
  Scales the rate by a factor that moves in a line: a warm-up, or a decay.
optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max, { eta_min = 0 })
  The rate falls along a cosine to eta_min in T_max steps, and then rises again.
optim.lr_scheduler.LambdaLR(optimizer, lr_lambda)
optim.lr_scheduler.WarmupCosineLR(optimizer, total_steps, { warmup_steps = 0, end_factor = 0 })
optim.lr_scheduler.SequentialLR(optimizer, schedulers, milestones)
optim.lr_scheduler.ChainedScheduler(schedules)

lk.data.Loader({ tensor, ... }, { batch_size = 1, global_batch_size, shuffle, seed = 0, drop_last, warn_uneven = true,
    group })
  This rank's share of each batch: for x, y in loader:epoch() do. batch_size is for each rank, and
  global_batch_size instead fixes the whole batch, whatever their number.
loader:state_dict()
  The epoch, the position in it and the seed. They hold for another number of ranks too.
lk.data.TokenFile(path, { dtype })
  A file of token ids, for :read(first, count), :windows(starts, length) and #.
lk.data.read_csv(path, { delimiter, decimal, header, skip_rows, columns, missing, empty_rows, summary_rows, dtype,
    return_header })
lk.data.read_idx(path)
  The tensor in an IDX file, as in MNIST, plain or gzipped.
lk.data.write_npy(path, tensor)
  Writes a NumPy .npy file.
testing.attempt(ranks, body, { timeout = 60, device = "cpu", args })
testing.run(ranks, body, { timeout = 60, device = "cpu", args })
  Runs a job that must succeed, as testing.attempt does. Returns what each rank returned, at [rank + 1].
lk.console.Progress(total, { label, initial })
  A line of progress, which :step(metrics) advances. Only rank 0 shows it. initial counts an earlier run's steps.
lk.console.Log(path, { resume })
  A JSON Lines file that rank 0 writes. It starts afresh or, with a step as resume, keeps the lines up to that step.
log:close()
  Closes the file, as a <close> variable does.
]]

---@type table<string, lk.Help>
local topics, latest = {}, {}
for line in TOPICS:gmatch("[^\n]+") do
  local name, usage = line:match("^([%w_.:]+)(%(.*)$")
  if name then
    latest = { usage = usage }
    topics[name] = latest
  elseif line:find("^    ") then
    latest.usage = latest.usage .. line:sub(4)
  else
    latest.text = (latest.text and latest.text .. "\n" or "") .. line:sub(3)
  end
end
return topics
