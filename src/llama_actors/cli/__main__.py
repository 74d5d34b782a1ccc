from llama_actors.cli import main

main()
