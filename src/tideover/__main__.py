from tideover.cli import main

main()
