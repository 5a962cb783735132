"""What several families use. It is a package so that every module beside it is a family."""
