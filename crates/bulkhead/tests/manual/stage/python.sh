echo ada >names.txt
