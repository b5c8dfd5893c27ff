"""A command, a cell and a function, each in a sandbox."""

from bulkhead_sandbox import Sandbox, sandboxed

with Sandbox() as sandbox:
    sandbox.files.write("greeting.txt", "hello")
    print(sandbox.run("cat greeting.txt").stdout)
    print(sandbox.run_code("6 * 7").value)


@sandboxed(timeout=60)
def primes_below(limit: int) -> int:
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(2, limit))


print(primes_below(10_000).value)
