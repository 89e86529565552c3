"""The engine: a background process that keeps Ray and Barca loaded between commands.

thin_client  sends a command line to the engine's socket (`rpc` does so for the API and the server)
control      starts an engine if none is listening, and lists and stops engines
main         the engine's start and end, and its child that hosts Ray
engine       its event loop, which forks runners and workers
runner       executes commands, with the workers that `prewarm` has made ready
shim         what Ray runs as a worker: it asks the engine to fork one
instance     an engine's folder
"""
