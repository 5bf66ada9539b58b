from tdml_node.cli import main

main(prog_name="tdml-node")
