export API_KEY=$KEY
echo 'import os; assert os.environ["API_KEY"] and not os.access(".", os.W_OK)' >review.py
