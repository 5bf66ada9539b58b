from tdml_client.cli import main

main(prog_name="tdml")
