# The benchmark's models, except EGNN, which is specs/models/egnn.mp. Their PyG equivalents are in baselines.py.

from std.conv import EdgeConv, GATv2Conv, GCNConv, GINEConv, GPSConv, PNAConv, RGCNConv, SAGEConv, TransformerConv

model GATv2(classes, width, layers, heads) {
  input x: node[width]

  update h = x
  for i in range(layers) {
    param convs = GATv2Conv(width, width // heads, heads)
    param norms = LayerNorm(width)
    update h = h + relu(norms(convs(h)))
  }
  param head = Linear(width, classes)
  output logits = head(h)
}

model Transformer(classes, width, layers, heads) {
  input x: node[width]

  update h = x
  for i in range(layers) {
    param convs = TransformerConv(width, width // heads, heads)
    param norms = LayerNorm(width)
    update h = h + relu(norms(convs(h)))
  }
  param head = Linear(width, classes)
  output logits = head(h)
}

model GCN(features, classes, width, layers, dropout) {
  input x: node[features]

  update h = x
  for i in range(layers - 1) {
    param convs = GCNConv(shape(h)[0], width)
    param norms = BatchNorm(width)
    update h = dropout(relu(norms(convs(h))), dropout)
  }
  param last = GCNConv(width, classes)
  output logits = last(h)
}

model RGCN(features, classes, width, layers, relations) {
  input x: node[features]
  input edge_type: edge int

  update h = x
  for i in range(layers) {
    param convs = RGCNConv(shape(h)[0], width, relations)
    update h = relu(convs(h, edge_type))
  }
  param head = Linear(width, classes)
  output logits = head(h)
}

model GraphSAGE(features, classes, width, layers) {
  input x: node[features]

  update h = x
  for i in range(layers) {
    param convs = SAGEConv(shape(h)[0], width)
    update h = relu(convs(h))
  }
  param head = Linear(width, classes)
  output logits = head(h)
}

layer NormalizedMLP(features, width) {
  input x: any[features]
  param mlp = MLP([features, width, width])
  param norm = LayerNorm(width)
  output y = norm(mlp(x))
}

model MeshGraphNets(features, edge_features, targets, width, layers) {
  input x: node[features]
  input edge_attr: edge[edge_features]
  param node_encoder = NormalizedMLP(features, width)
  param edge_encoder = NormalizedMLP(edge_features, width)

  update h = node_encoder(x)
  message e = edge_encoder(edge_attr)
  for i in range(layers) {
    param edge_mlps = NormalizedMLP(3 * width, width)
    param node_mlps = NormalizedMLP(2 * width, width)
    message e = e + edge_mlps(concat([e, h[src], h[dst]]))
    aggregate received = sum(e)
    update h = h + node_mlps(concat([h, received]))
  }
  param decoder = MLP([width, width, targets])
  output y = decoder(h)
}

fn shifted_softplus(x) = softplus(x) - log(2)

# The state_dict keys are those of PyG's `InteractionBlock`.
layer Interaction(width, basis) {
  input h: node[width]
  input gaussians: edge[basis]
  input envelope: edge
  param filter1 = Linear(basis, width) as "mlp.0"
  param filter2 = Linear(width, width) as "mlp.2"
  param lin1 = Linear(width, width, bias = false) as "conv.lin1"
  param lin2 = Linear(width, width) as "conv.lin2"
  param lin = Linear(width, width)

  aggregate a = sum(lin1(h[src]) * filter2(shifted_softplus(filter1(gaussians))) * envelope)
  output y = lin(shifted_softplus(lin2(a)))
}

model SchNet(elements, width, layers, basis, cutoff) {
  input z: node int
  input pos: node point[3]
  param embed = Embedding(elements, width)

  message r = norm(pos[src] - pos[dst])
  message gaussians = exp(-0.5 * ((r - linspace(0, cutoff, basis)) * (basis - 1) / cutoff) ** 2)
  message envelope = (cos(pi * r / cutoff) + 1) / 2
  update h = embed(z)
  for i in range(layers) {
    param blocks = Interaction(width, basis)
    update h = h + blocks(h, gaussians, envelope)
  }
  param head = MLP([width, width // 2, 1], shifted_softplus)
  readout energy = sum(head(h)[0])
  output energy
  output forces: node vector[3] = -grad(energy, pos)
}

model GINE(features, edge_features, width, layers) {
  input x: node[features]
  input edge_attr: edge[edge_features]
  param embed = Linear(features, width)

  update h = embed(x)
  for i in range(layers) {
    param convs = GINEConv(MLP([width, 2 * width, width]), edge_dim = edge_features)
    param norms = BatchNorm(width)
    update h = relu(norms(convs(h, edge_attr)))
  }
  param head = MLP([width, width, 1])
  readout y = head(mean(h))
  output y
}

model GPS(features, edge_features, width, layers, heads) {
  input x: node[features]
  input edge_attr: edge[edge_features]
  param embed = Linear(features, width)
  param embed_edges = Linear(edge_features, width)

  update h = embed(x)
  message e = embed_edges(edge_attr)
  for i in range(layers) {
    param convs = GPSConv(width, GINEConv(MLP([width, width, width])), heads)
    update h = convs(h, edge_attr = e)
  }
  param head = MLP([width, width, 1])
  readout y = head(mean(h))
  output y
}

model PNA(features, edge_features, width, layers, aggregators, scalers, degree_histogram) {
  input x: node[features]
  input edge_attr: edge[edge_features]
  param embed = Linear(features, width)

  update h = embed(x)
  for i in range(layers) {
    param convs = PNAConv(width, width, aggregators, scalers, degree_histogram, edge_dim = edge_features)
    param norms = BatchNorm(width)
    update h = relu(norms(convs(h, edge_attr)))
  }
  param head = MLP([width, width, 1])
  readout y = head(mean(h))
  output y
}

model PointClassifier(features, classes, width, layers) {
  input x: node[features]

  update h = x
  for i in range(layers) {
    param convs = EdgeConv(MLP([2 * shape(h)[0], width, width]))
    update h = relu(convs(h))
  }
  param head = MLP([width, width, classes])
  readout logits = head(max(h))
  output logits
}
