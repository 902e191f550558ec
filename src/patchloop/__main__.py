from patchloop.cli import main

main(prog_name="patchloop")
