"""Times training steps of whole models against PyG, on the CPU or a GPU."""
