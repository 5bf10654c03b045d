"""The kernels. Each is `kernel(task, thread, *arguments)`, compiled by `runtime.compiler`."""
