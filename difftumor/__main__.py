from difftumor.cli import main

main()
