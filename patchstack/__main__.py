from patchstack.cli.main import main

main()
