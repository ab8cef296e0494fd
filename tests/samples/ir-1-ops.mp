# The source of the `ir-1-NAME.json` files, which release 0.1.0 wrote.
model gradients {
  input x: node
  input a: node = 0
  input b: node = 0
  let z = dropout(x, 0.5)
  output da = grad(x * a + 10 * b, a)
  output dz = grad(z * z + 10 * x, z)
  output d2x = grad(grad(x ** 3, x), x)
}

model neighbours {
  input pos: node point[2]
  aggregate nearest over knn(pos, 1) = sum(norm(pos[src] - pos[dst]))
  aggregate energy over radius(pos, 4.5) = sum(dot(pos[src] - pos[dst], pos[src] - pos[dst]))
  output nearest
  output forces: node vector[2] = -grad(energy, pos)
}

model spectrum {
  input x: node
  let v, values = laplacian_eigen(edges, 2)
  output values
  output y = x * dot(v, v)
}

aggregator running_mean(m) {
  fold x in m with n = 0, mu = 0 {
    let n = n + 1
    let mu = mu + (x - mu) / n
  }
  return mu
}

model folds {
  input x: node
  aggregate y = running_mean(x[src])
  output y
  output dx = grad(y, x)
}
