from tpukit.cli.main import run

run()
