# The timed layers that the standard library lacks. Their PyG equivalents are in baselines.py.

layer MLPMessage(d) {
  input x: node[d]
  param net = MLP([2 * d, d, d])

  aggregate a = sum(net(concat([x[dst], x[src]])))
  output a
}

fn shifted_softplus(x) = softplus(x) - log(2)

# One interaction of SchNet, with the forces of its energy.
model SchNet(d, basis = 50, cutoff = 5.0) {
  input x: node[d]
  input pos: node point[3]
  param filter1 = Linear(basis, d) as "block.mlp.0"
  param filter2 = Linear(d, d) as "block.mlp.2"
  param lin1 = Linear(d, d, bias = false) as "block.conv.lin1"
  param lin2 = Linear(d, d) as "block.conv.lin2"
  param lin = Linear(d, d) as "block.lin"
  param head = MLP([d, d // 2, 1], shifted_softplus)

  message r = norm(pos[src] - pos[dst])
  message gaussians = exp(-0.5 * ((r - linspace(0, cutoff, basis)) * (basis - 1) / cutoff) ** 2)
  message w = filter2(shifted_softplus(filter1(gaussians))) * (cos(pi * r / cutoff) + 1) / 2
  aggregate a = sum(lin1(x[src]) * w)
  update x = x + lin(shifted_softplus(lin2(a)))
  readout energy = sum(head(x)[0])
  output forces: node vector[3] = -grad(energy, pos)
}

# Nine layers from no paper.

# Differences to the neighbours, averaged under a gate for each feature.
layer GatedDrift(d) {
  input x: node[d]
  param gate = Linear(2 * d, d)
  param value = Linear(d, d)

  message g = sigmoid(gate(concat([x[dst], x[src]])))
  aggregate a = sum(g * (value(x[src]) - x[dst])) / (sum(g) + 0.001)
  output a
}

# Each feature attends to the neighbours that are closest in that feature.
layer NearestFeature(d) {
  input x: node[d]
  param lin = Linear(d, d)
  param sharpness: [d] = 1

  message m = lin(x[src])
  aggregate a = sum(softmax(-sharpness * (m - x[dst]) ** 2) * m)
  output a
}

# A filter made from the product of both ends, through a bottleneck.
layer ProductFilter(d) {
  input x: node[d]
  param net = MLP([d, 16, d], silu)

  message m = tanh(net(x[dst] * x[src])) * x[src]
  aggregate a = mean(m) + min(m)
  output a
}

# How far the neighbours spread around a node in each feature, under a gate of its own.
layer GatedRange(d) {
  input x: node[d]
  param gate = Linear(d, d)
  param lin = Linear(2 * d, d)

  message m = x[src] - x[dst]
  aggregate width = max(m) - min(m)
  aggregate distance = mean(abs(m))
  update y = lin(concat([sigmoid(gate(x)) * width, distance]))
  output y
}

# Neighbours vote by the square of their cosine to the node, if that is positive.
layer CosineVote(d) {
  input x: node[d]
  param key = Linear(d, 24)
  param value = Linear(d, d)

  update k = key(x) / sqrt(dot(key(x), key(x)) + 0.001)
  message w = relu(dot(k[src], k[dst])) ** 2
  aggregate a = sum(w * value(x[src])) / (sum(w) + 1)
  update y = x + gelu(a)
  output y
}

# Each edge scales and shifts its sender, and the messages add up as energies.
layer EdgeEnergy(d, edge_dim) {
  input x: node[d]
  input edge_attr: edge[edge_dim]
  param lin = Linear(d, d)
  param scale = Linear(edge_dim, d)
  param shift = Linear(edge_dim, d)

  message m = softplus(scale(edge_attr)) * lin(x[src]) + shift(edge_attr)
  aggregate a = log(1 + sum(m ** 2)) * tanh(sum(m))
  output a
}

# The last three were written after the compiler was tuned.

# A step of diffusion for each of four learned distances, which slows down between nodes that are far apart.
layer HeatMix(d) {
  input x: node[d]
  param place = Linear(d, 4 * 6)
  param lin = Linear(4 * d, d)

  update p = reshape(place(x), [4, 6])
  message w = exp(-dot(p[src] - p[dst], p[src] - p[dst]) / 6)
  aggregate flow = mean(w[:, None] * (x[src] - x[dst])[None, :])
  update y = x + lin(flatten(flow))
  output y
}

# The mean of the neighbours as each node scales them, times a soft count of those that it scales to about 0.
layer QuietCount(d) {
  input x: node[d]
  param scale = Linear(d, d)
  param lin = Linear(d, d)

  message m = tanh(scale(x[dst])) * lin(x[src])
  aggregate a = log(1 + sum(exp(-abs(m)))) * silu(mean(m))
  output a
}

# Each edge type has a mask and a prototype, and a neighbour counts by how far it is from that.
layer TypedContrast(d, types) {
  input x: node[d]
  input edge_type: edge int
  param mask: [types, d] = normal(1)
  param prototype: [types, d] = normal(1)
  param net = MLP([2 * d, d, d])

  message m = mask[edge_type] * (x[src] - prototype[edge_type])
  aggregate a = sum(m / sqrt(1 + dot(m, m) / d))
  update y = net(concat([x, a]))
  output y
}
