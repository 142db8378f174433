from softsense.cli import main

main()
